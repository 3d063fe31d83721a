"""Tangent spaces: classes whose tangent is not their buffers."""

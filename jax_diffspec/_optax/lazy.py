"""`optax`, for annotations. It is optional, so only `typing.get_type_hints` imports it."""

from typing import TYPE_CHECKING, Any

from .optax_facts import library

__all__ = ["optax"]


class _ImportedOnUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools probe each global of a module for such names.
            raise AttributeError(name)
        return getattr(library(), name)


if TYPE_CHECKING:
    import optax
else:
    optax = _ImportedOnUse()

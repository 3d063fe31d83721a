"""What stands in a derivative where there is no derivative."""

from __future__ import annotations

from typing import Final, NoReturn, Self, TypeVar

import jax

T = TypeVar("T")

_NOT_AN_ARRAY = (
    "NoTangent is not an array: a derivative holds it for an index, a constant, a frozen buffer, "
    "and each place but the first of a shared NNX Variable. "
    "To train, use jax_diffspec.wrap_optimizer and jax_diffspec.apply_updates. To add up "
    "gradients, start from jax_diffspec.zero_tangent(params); if one holds JAX's float0 instead, "
    "add with jax_diffspec.tree.map. To use one as a sparse matrix, or to return a BCOO from vmap, "
    "pass keep_structure=True."
)
_MOVES_A_FIXED_BUFFER = (
    "a number cannot be added to NoTangent, or taken from it: as in g + decay * p, that would move "
    "an index, a constant or a frozen buffer. Compute with jax_diffspec.tree.map, which skips "
    "those, or use jax_diffspec.wrap_optimizer. In a plain step, the parameter comes first."
)


class _Explaining(type):
    """Puts the advice in the `repr` of the class, which is all that JAX prints in a refusal."""

    def __repr__(cls) -> str:
        return f"<class {cls.__name__!r}: {_NOT_AN_ARRAY}>"


class NoTangentType(metaclass=_Explaining):
    """The class of `NoTangent`, which is its only instance.

    Scaling `NoTangent` gives `NoTangent`, and adding it to a parameter or subtracting it from one
    gives the parameter. So `p - rate * NoTangent` is `p` itself.
    """

    __slots__ = ()
    __array_ufunc__ = None  # This makes NumPy's operators defer to `__radd__` and the like.

    def __new__(cls) -> NoTangentType:
        return NoTangent

    def __repr__(self) -> str:
        return "NoTangent"

    def __reduce__(self) -> tuple[type[NoTangentType], tuple[()]]:
        return NoTangentType, ()

    def __bool__(self) -> bool:
        return False

    def _absorb(self, other: object = None) -> Self:
        return self

    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __truediv__ = __pow__ = _absorb
    __neg__ = __pos__ = __abs__ = _absorb

    def _vanish(self, other: T) -> T:
        return other

    __radd__ = __rsub__ = _vanish

    def __add__(self, other: object) -> Self:
        if other is not self:
            raise TypeError(_MOVES_A_FIXED_BUFFER)
        return self

    __sub__ = __add__

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    __array__ = __float__ = __complex__ = __int__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}: {_NOT_AN_ARRAY}")


NoTangent: Final[NoTangentType] = object.__new__(NoTangentType)
"""What a derivative holds for a buffer that has none: a pytree with no leaves.

It absorbs scaling, and adding it changes nothing, so a step leaves that buffer as it is. To add
anything else to it is an error. Like `None`, it is false and equals only itself.

Examples:
    >>> 2.0 - 0.1 * jds.NoTangent
    2.0
"""

jax.tree_util.register_pytree_node(NoTangentType, lambda _: ((), None), lambda *_: NoTangent)

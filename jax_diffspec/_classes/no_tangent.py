"""What stands in a derivative where there is no derivative: `NoTangent` and the guard."""

from __future__ import annotations

from typing import Any, ClassVar, Final, NoReturn, Self, TypeVar

import jax

T = TypeVar("T")


class _Explaining(type):
    def __repr__(cls) -> str:
        # The type is all that `jax.numpy` prints of an argument that it refuses.
        return f"<class {cls.__name__!r}: {getattr(cls, '_not_an_array', '')}>"


class _Absorbing(metaclass=_Explaining):
    """Swallows scaling and vanishes from sums, so `p - rate * g` is `p` itself."""

    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators
    _not_an_array: ClassVar[str]

    def _absorb(self, other: object = None) -> Self:
        return self

    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __truediv__ = __pow__ = _absorb
    __neg__ = __pos__ = __abs__ = _absorb

    def _vanish(self, other: T) -> T:
        return other

    __add__ = __radd__ = __rsub__ = _vanish

    def __sub__(self, other: Any) -> Any:
        return -other

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self._not_an_array)

    __array__ = __float__ = __complex__ = __int__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}: {self._not_an_array}")


class NoTangentType(_Absorbing):
    """The type of `NoTangent`, which fills a derivative's slot for a constant buffer."""

    __slots__ = ()
    _not_an_array = (
        "NoTangent is not an array: it marks a buffer that has no derivative. Use "
        "jnp.zeros_like(primal) for zeros, read the value from the primal, or use "
        "jax_diffspec.tree.map, which visits tangent buffers only."
    )

    def __new__(cls) -> NoTangentType:
        return NoTangent

    def __repr__(self) -> str:
        return "NoTangent"

    def __reduce__(self) -> tuple[type[NoTangentType], tuple[()]]:
        return NoTangentType, ()


NoTangent: Final[NoTangentType] = object.__new__(NoTangentType)
"""What a derivative holds for a constant: a pytree with no leaves, which absorbs arithmetic.

Examples:
    >>> 2.0 - 0.1 * jds.NoTangent
    2.0
"""

jax.tree_util.register_pytree_node(NoTangentType, lambda _: ((), None), lambda *_: NoTangent)


class Guard(_Absorbing):
    """What one structure buffer of a derivative flattens to, so that no update can add it."""

    __slots__ = ("buffer",)
    _not_an_array = (
        "this is the guard on a derivative's structure buffer, which has no derivative. Use "
        "jnp.zeros_like(primal) for zeros, read the buffer from the primal, or use "
        "jax_diffspec.tree.map, which visits tangent buffers only."
    )

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    def __repr__(self) -> str:
        return f"Guard({self.buffer!r})"


_BUFFER_KEY = jax.tree_util.GetAttrKey("buffer")

jax.tree_util.register_pytree_with_keys(
    Guard,
    lambda guard: ([(_BUFFER_KEY, guard.buffer)], None),
    lambda _, children: Guard(*children),
    lambda guard: ((guard.buffer,), None),
)

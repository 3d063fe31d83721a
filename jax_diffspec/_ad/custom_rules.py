"""`custom_jvp` and `custom_vjp`, for functions whose arguments and results may be any tree."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.custom_derivatives import CustomVJPPrimal

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.leaf_kinds import is_array
from .._declare.no_tangent import NoTangent
from .._tree.mapping import map as map_tangents
from .._tree.parts import Parts, take_apart
from .carrier import Carrier, carry
from .custom_call import Invocation, from_jax, to_jax
from .custom_cotangents import read_from_rule

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _CustomFunction(Generic[T]):
    def __init__(
        self,
        fun: Callable[..., T],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, fun, updated=())  # type: ignore[arg-type]
        self.fun = fun
        self._name = getattr(fun, "__name__", repr(fun))
        names = list(inspect.signature(fun).parameters) if nondiff_argnames else []
        for name in nondiff_argnames:
            if name not in names:
                raise ValueError(
                    f"nondiff_argnames has {name!r}, which is no parameter of "
                    f"{self._name}. {errors.suggest(name, names)}"
                )
        self.nondiff_argnums = tuple(
            sorted({*nondiff_argnums, *map(names.index, nondiff_argnames)})
        )

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The call by position alone, with its defaults, which is how the rules take it."""
        if isinstance(self.fun, functools.partial) and not kwargs:
            return args
        bound = inspect.signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if by_keyword := bound.kwargs.keys() & kwargs.keys():
            raise TypeError(
                f"{self._name} got the keyword-only argument {min(by_keyword)!r}, but its rules "
                "take all by position. Make it positional, and list it in nondiff_argnames."
            )
        return bound.args


class custom_jvp(_CustomFunction[T]):
    """`jax.custom_jvp`, with a rule that gets and returns derivatives in the user's classes.

    Args:
        fun: a function of any trees.
        nondiff_argnums: the arguments that have no derivative, which the rules get first.
        nondiff_argnames: the same, by name.

    Examples:
        >>> total = jds.custom_jvp(lambda A: A.sum())
        >>> _ = total.defjvp(lambda primals, tangents: (total(*primals), tangents[0].sum()))
        >>> print(jds.grad(total)(SparseMatrix.fromdense(jnp.eye(2))).data)
        [1. 1.]
    """

    jvp: Callable[..., Any] | None = None
    symbolic_zeros = False

    def defjvp(self, jvp: F, symbolic_zeros: bool = False) -> F:
        """Sets the rule: `jvp(*nondiff_args, primals, tangents)` gives `(output, tangent)`."""
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Sets one rule an argument: `jvp(tangent, output, *primals)`, or `None` for zero."""
        if self.nondiff_argnums:
            raise TypeError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
            out = self(*primals)
            pairs = zip(jvps, tangents, strict=False)
            terms = [f(t, out, *primals) for f, t in pairs if f and t is not NoTangent]
            add = functools.partial(map_tangents, operator.add, frozen=True)
            return out, functools.reduce(add, terms) if terms else NoTangent

        self.defjvp(jvp)

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        if (jvp := self.jvp) is None:
            raise AttributeError(f"{self._name} has no rule yet. Give it one with defjvp.")
        call = Invocation(self.fun, self._name, takes_refs=False)

        def rule(primals: Any, raw: Any) -> tuple[list[Any], list[Any]]:
            inputs = call.inputs(primals[0])
            tangents = tuple(
                from_jax(inputs[i], call.rests[i].chosen, raw[0][i], cotangent=False)
                for i in call.diff
            )
            nondiff, diff = call.arguments(inputs, call.nondiff), call.arguments(inputs, call.diff)
            out, out_dot = call.pair(
                call.run(jvp, *nondiff, tuple(diff), tangents), "JVP", "tangent"
            )
            output = call.leave(out, inputs)
            what = f"the tangent from the rule of {self._name}"
            buffers = read_from_rule(output.tangents(), out_dot, what, backward=False)
            return output.buffers, to_jax(
                output.tangents(), output.chosen, buffers, cotangent=False
            )

        flat = jax.custom_jvp(call.primal())
        flat.defjvp(rule, symbolic_zeros=self.symbolic_zeros)
        return call.through(flat, self._positional(args, kwargs), self.nondiff_argnums)  # type: ignore[no-any-return]


class custom_vjp(_CustomFunction[T]):
    """`jax.custom_vjp`, with rules that get and return derivatives in the user's classes.

    Args:
        fun: a function of any trees.
        nondiff_argnums: the arguments that have no derivative, which the rules get first.
        nondiff_argnames: the same, by name.

    Examples:
        >>> total = jds.custom_vjp(lambda A: A.sum())
        >>> total.defvjp(lambda A: (total(A), A), lambda A, g: (A.with_data(jnp.full(A.nse, g)),))
        >>> print(jds.grad(total)(SparseMatrix.fromdense(jnp.eye(2))).data)
        [1. 1.]
    """

    fwd: Callable[..., Any] | None = None
    bwd: Callable[..., Any] | None = None
    symbolic_zeros = False
    optimize_remat = False
    _options: Mapping[str, Any] = types.MappingProxyType({})
    _jaxs_rules: tuple[tuple[str, Any, Any], ...] = ()  # each method's name and arguments

    def defvjp(
        self,
        fwd: Callable[..., tuple[T, Any]],
        bwd: Callable[..., Sequence[Any]],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
        **options: Any,
    ) -> None:
        """Sets the rules.

        `fwd(*args)` gives `(output, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives
        a cotangent, or `None` for zero, for each other argument. `options` are passed on to JAX.
        """
        # JAX checks the options now.
        jax.custom_vjp(self.fun).defvjp(fwd, bwd, **options)  # type: ignore[arg-type]
        self._options = options
        self.fwd, self.bwd = fwd, bwd
        self.symbolic_zeros, self.optimize_remat = symbolic_zeros, optimize_remat

    def __getattr__(self, name: str) -> Callable[..., None]:
        """JAX's further ways to set rules, such as `defremat`, which serve plain trees only."""
        if not (name.startswith("def") and hasattr(jax.custom_vjp, name)):
            raise AttributeError(f"custom_vjp has no attribute {name!r}")

        def define(*args: Any, **kwargs: Any) -> None:
            self._jaxs_rules += ((name, args, kwargs),)

        return define

    def _call_jaxs_own(self, args: tuple[Any, ...]) -> Any:
        def plain(tree: Any, label: str) -> Any:
            if not take_apart(tree, label).plan.plain:
                raise TypeError(
                    f"{self._name} has a rule from {self._jaxs_rules[0][0]}, which takes no "
                    f"declared class, but there is one in {label}. Use defvjp, or pass the free "
                    "tree of jax_diffspec.partition."
                )
            return tree

        own = jax.custom_vjp(self.fun, self.nondiff_argnums)
        if self.fwd and self.bwd:
            own.defvjp(
                self.fwd, self.bwd, self.symbolic_zeros, self.optimize_remat, **self._options
            )
        for name, rules, options in self._jaxs_rules:
            getattr(own, name)(*rules, **options)
        return plain(own(*plain(args, "its arguments")), "its output")

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        if self._jaxs_rules:
            return self._call_jaxs_own(self._positional(args, kwargs))  # type: ignore[no-any-return]
        fwd, bwd, symbolic = self.fwd, self.bwd, self.symbolic_zeros
        if fwd is None or bwd is None:
            raise AttributeError(f"{self._name} has no rules yet. Give it them with defvjp.")
        call = Invocation(self.fun, self._name, takes_refs=True)

        def forward(values: Any) -> tuple[list[Any], Carrier]:
            arrays = [[value.value for value in group] for group in values] if symbolic else values
            inputs = call.inputs(arrays)
            for_rule = list(inputs)
            if symbolic:
                for i in call.diff:
                    for_rule[i] = _as_vjp_primals(call.rests[i].with_buffers(values[i]))
            returned = call.run(fwd, *call.arguments(for_rule))
            out, residuals = call.pair(returned, "forward", "residuals")
            output = call.leave(out, inputs)
            kept = [p.without_values() if i in call.diff else p for i, p in enumerate(inputs)]
            # They travel together, so that the primal's own indices are still recognised as such.
            saved = take_apart(residuals, "the residuals", Role.CONSTANT)
            return output.buffers, carry(saved, output.without_values(), *kept)

        def backward(saved: Carrier, raw: list[Any]) -> tuple[list[list[Any]]]:
            residuals, output, *inputs = saved.unpack()
            assert call.output is not None
            cotangent = from_jax(output, call.output.chosen, raw, cotangent=True)
            given = bwd(*call.arguments(inputs, call.nondiff), residuals.whole(), cotangent)
            if not isinstance(given, tuple | list) or len(given) != len(call.diff):
                raise TypeError(
                    f"the backward rule of {self._name} must return a tuple of {len(call.diff)} "
                    "cotangents, one for each argument not in nondiff_argnums. Use None for zero."
                )
            result: list[list[Any]] = [[None] * len(rest.chosen) for rest in call.rests]
            for i, one in zip(call.diff, given, strict=True):
                what = f"the cotangent for argument {i} of {self._name}"
                buffers = read_from_rule(inputs[i], one, what, backward=True)
                result[i] = to_jax(inputs[i], call.rests[i].chosen, buffers, cotangent=True)
            return (result,)

        flat = jax.custom_vjp(call.primal())
        flat.defvjp(
            forward,
            backward,
            symbolic_zeros=symbolic,
            optimize_remat=self.optimize_remat,
            **self._options,
        )
        return call.through(flat, self._positional(args, kwargs), self.nondiff_argnums)  # type: ignore[no-any-return]


def _as_vjp_primals(parts: Parts) -> Parts:
    """With `symbolic_zeros`, a forward rule expects every array wrapped, constants too."""
    leaves = [CustomVJPPrimal(leaf, False) if is_array(leaf) else leaf for leaf in parts.leaves]
    return parts.with_leaves(leaves)

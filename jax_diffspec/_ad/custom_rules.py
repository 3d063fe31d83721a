"""`custom_jvp` and `custom_vjp`, for functions whose arguments and results may be any tree.

Each call makes JAX's own custom function on flat lists of arrays, with rules that translate for the
user's rules. `Invocation`, in `custom_call.py`, holds what those translations share.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax.custom_derivatives import CustomVJPPrimal, zero_from_primal

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.leaf_kinds import is_array
from .._declare.no_tangent import NoTangent
from .._declare.types import Buffer, PyTree
from .._jax_tools.kept_rules import with_jvp
from .._jax_tools.residuals import apart_from
from .._tree.mapping import map as map_tangents
from .._tree.parts import Parts, take_apart
from .carrier import Carrier, carry
from .custom_call import Invocation, Passed, from_jax, to_jax
from .custom_cotangents import read_from_rule

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


Rule = Callable[..., PyTree]


class _DeferredDefinition(NamedTuple):
    """A call such as `defremat(...)`, kept to be repeated on JAX's own `custom_vjp`."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _CustomFunction(Generic[T]):
    """What `custom_jvp` and `custom_vjp` share: the function, and how its arguments are read."""

    _known_signature: inspect.Signature | None = None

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
        named = [names.index(name) for name in nondiff_argnames]
        self.nondiff_argnums = tuple(sorted({*nondiff_argnums, *named}))

    def _signature(self) -> inspect.Signature:
        """That of the function. To work it out would take a tenth of each eager call."""
        if self._known_signature is None:
            self._known_signature = inspect.signature(self.fun)
        return self._known_signature

    def _positional(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple[PyTree, ...]:
        """The call by position alone, with its defaults, which is how the rules take it."""
        if isinstance(self.fun, functools.partial) and not kwargs:
            return args
        bound = self._signature().bind(*args, **kwargs)
        bound.apply_defaults()
        keyword_only = bound.kwargs.keys() & kwargs.keys()
        if keyword_only:
            raise TypeError(
                f"{self._name} got the keyword-only argument {min(keyword_only)!r}, but its rules "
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

    jvp: Rule | None = None
    symbolic_zeros = False

    def defjvp(self, jvp: F, symbolic_zeros: bool = False) -> F:
        """Sets the rule: `jvp(*nondiff_args, primals, tangents)` gives `(output, tangent)`."""
        self.jvp = jvp
        self.symbolic_zeros = symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Rule | None) -> None:
        """Sets one rule an argument: `jvp(tangent, output, *primals)`, or `None` for zero."""
        if self.nondiff_argnums:
            raise TypeError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def jvp(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[T, PyTree]:
            output = self(*primals)
            terms = []
            for rule, tangent in zip(jvps, tangents, strict=False):
                if rule and tangent is not NoTangent:
                    terms.append(rule(tangent, output, *primals))
            if not terms:
                return output, NoTangent
            add = functools.partial(map_tangents, operator.add, frozen=True)
            return output, functools.reduce(add, terms)

        self.defjvp(jvp)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> T:
        jvp = self.jvp
        if jvp is None:
            raise AttributeError(f"{self._name} has no rule yet. Give it one with defjvp.")
        symbolic_zeros = self.symbolic_zeros
        call = Invocation(self.fun, self._name, takes_refs=False)

        def rule(
            primals: tuple[Passed], tangents: tuple[Passed]
        ) -> tuple[list[Buffer], list[Buffer]]:
            return _run_jvp_rule(jvp, call, primals[0], tangents[0], symbolic_zeros)

        flat = with_jvp(call.primal(), rule, symbolic_zeros)
        result: T = call.through(flat, self._positional(args, kwargs), self.nondiff_argnums)
        return result


def _run_jvp_rule(
    jvp: Rule, call: Invocation, passed: Passed, passed_tangents: Passed, symbolic_zeros: bool
) -> tuple[list[Buffer], list[Buffer]]:
    """Runs the user's rule on JAX's arrays. Gives the output's passed leaves and their tangents."""
    inputs = call.inputs(passed)
    tangents = []
    for number in call.diff:
        rest = call.rests[number]
        arrays = list(passed_tangents[number])
        for index in _frozen_among_passed(rest):
            arrays[index] = zero_from_primal(passed[number][index], symbolic_zeros)
        tangents.append(from_jax(inputs[number], rest.chosen, arrays, cotangent=False))
    nondiff_args = call.arguments(inputs, call.nondiff)
    primals = call.arguments(inputs, call.diff)

    returned = call.run(jvp, *nondiff_args, tuple(primals), tuple(tangents))
    output_tree, output_tangent = call.pair(returned, "JVP", "tangent")

    output = call.leave(output_tree, inputs)
    what = f"the tangent from the rule of {call.name}"
    buffers = read_from_rule(output.tangents(), output_tangent, what, backward=False)
    tangents_for_jax = to_jax(output.tangents(), output.chosen, buffers, cotangent=False)
    return output.buffers, tangents_for_jax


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

    fwd: Rule | None = None
    bwd: Rule | None = None
    symbolic_zeros = False
    optimize_remat = False
    _options: Mapping[str, Any] = types.MappingProxyType({})
    _jaxs_rules: tuple[_DeferredDefinition, ...] = ()

    def defvjp(
        self,
        fwd: Callable[..., tuple[T, PyTree]],
        bwd: Callable[..., Sequence[PyTree]],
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
        self.fwd = fwd
        self.bwd = bwd
        self.symbolic_zeros = symbolic_zeros
        self.optimize_remat = optimize_remat

    def __getattr__(self, name: str) -> Callable[..., None]:
        """JAX's further ways to set rules, such as `defremat`, which serve plain trees only."""
        if not (name.startswith("def") and hasattr(jax.custom_vjp, name)):
            raise AttributeError(f"custom_vjp has no attribute {name!r}")

        def define(*args: Any, **kwargs: Any) -> None:
            self._jaxs_rules += (_DeferredDefinition(name, args, kwargs),)

        return define

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> T:
        if self._jaxs_rules:
            return self._call_jaxs_own(self._positional(args, kwargs))
        fwd = self.fwd
        bwd = self.bwd
        symbolic_zeros = self.symbolic_zeros
        if fwd is None or bwd is None:
            raise AttributeError(f"{self._name} has no rules yet. Give it them with defvjp.")
        call = Invocation(self.fun, self._name, takes_refs=True)

        def forward(values: Passed) -> tuple[list[Buffer], Carrier]:
            return _run_forward_rule(fwd, call, values, symbolic_zeros)

        def backward(saved: Carrier, cotangents: list[Buffer]) -> tuple[Passed]:
            return (_run_backward_rule(bwd, call, saved, cotangents),)

        flat = jax.custom_vjp(call.primal())
        flat.defvjp(
            forward,
            backward,
            symbolic_zeros=symbolic_zeros,
            optimize_remat=self.optimize_remat,
            **self._options,
        )
        result: T = call.through(flat, self._positional(args, kwargs), self.nondiff_argnums)
        return result

    def _call_jaxs_own(self, args: tuple[PyTree, ...]) -> T:
        """Calls JAX's own `custom_vjp` with all the rules, since some have no translation here."""
        jaxs_own = jax.custom_vjp(self.fun, self.nondiff_argnums)
        if self.fwd and self.bwd:
            jaxs_own.defvjp(
                self.fwd, self.bwd, self.symbolic_zeros, self.optimize_remat, **self._options
            )
        for definition in self._jaxs_rules:
            define = getattr(jaxs_own, definition.method)
            define(*definition.args, **definition.kwargs)
        self._refuse_declared_classes(args, "its arguments")
        output = jaxs_own(*args)
        self._refuse_declared_classes(output, "its output")
        return output

    def _refuse_declared_classes(self, tree: PyTree, label: str) -> None:
        if not take_apart(tree, label).plan.is_plain:
            raise TypeError(
                f"{self._name} has a rule from {self._jaxs_rules[0].method}, which takes no "
                f"declared class, but there is one in {label}. Use defvjp, or pass the free "
                "tree of jax_diffspec.partition."
            )


def _run_forward_rule(
    fwd: Rule, call: Invocation, passed: Passed, symbolic_zeros: bool
) -> tuple[list[Buffer], Carrier]:
    """Runs the user's rule on JAX's arrays. Gives the output's passed leaves and the residuals."""
    if symbolic_zeros:
        # JAX has wrapped each array in a `CustomVJPPrimal`. The rule gets those wrappers too, in
        # the arguments that have a derivative.
        arrays = []
        for wrappers in passed:
            arrays.append([wrapper.value for wrapper in wrappers])
        inputs = call.inputs(arrays)
        for_rule = list(inputs)
        for number in call.diff:
            for_rule[number] = _as_vjp_primals(call.rests[number].with_buffers(passed[number]))
    else:
        inputs = for_rule = call.inputs(passed)

    returned = call.run(fwd, *call.arguments(for_rule))
    output_tree, residuals = call.pair(returned, "forward", "residuals")
    output = call.leave(output_tree, inputs)

    # The backward rule gets the `nondiff` arguments whole. Of the others, only the form is needed.
    saved_inputs = list(inputs)
    for number in call.diff:
        saved_inputs[number] = inputs[number].without_values()
    saved_residuals = take_apart(residuals, "the residuals", Role.CONSTANT)
    # One `Carrier` keeps an array that stands in two places one object. So a cotangent that is
    # built on indices from the residuals is seen to have the primal's own, with no comparison.
    saved = carry(saved_residuals, output.without_values(), *saved_inputs)
    if call.has_returned:
        saved = Carrier(apart_from(jax.tree.leaves(passed), saved.arrays), saved.packing)
    return output.buffers, saved


def _run_backward_rule(
    bwd: Rule, call: Invocation, saved: Carrier, output_cotangents: list[Buffer]
) -> Passed:
    """Runs the user's rule on JAX's arrays. Gives a cotangent, or `None`, for each passed leaf."""
    residuals, output, *inputs = saved.unpack()
    assert call.output is not None
    output_cotangent = from_jax(output, call.output.chosen, output_cotangents, cotangent=True)
    nondiff_args = call.arguments(inputs, call.nondiff)

    cotangents = bwd(*nondiff_args, residuals.whole(), output_cotangent)
    if not isinstance(cotangents, tuple | list) or len(cotangents) != len(call.diff):
        raise TypeError(
            f"the backward rule of {call.name} must return a tuple of {len(call.diff)} "
            "cotangents, one for each argument not in nondiff_argnums. Use None for zero."
        )

    for_jax: Passed = [[None] * len(rest.chosen) for rest in call.rests]
    for number, cotangent in zip(call.diff, cotangents, strict=True):
        what = f"the cotangent for argument {number} of {call.name}"
        buffers = read_from_rule(inputs[number], cotangent, what, backward=True)
        for_jax[number] = to_jax(inputs[number], call.rests[number].chosen, buffers, cotangent=True)
        for index in _frozen_among_passed(call.rests[number]):
            for_jax[number][index] = None
    return for_jax


def _frozen_among_passed(rest: Parts) -> list[int]:
    """The indices of an argument's passed leaves that are frozen. A rule moves none of them."""
    frozen = rest.plan.frozen
    return [index for index, position in enumerate(rest.chosen) if position in frozen]


def _as_vjp_primals(parts: Parts) -> Parts:
    """With `symbolic_zeros`, a forward rule expects every array wrapped, constants too."""
    leaves = list(parts.leaves)
    for position, leaf in enumerate(parts.leaves):
        if is_array(leaf):
            leaves[position] = CustomVJPPrimal(leaf, perturbed=False)
    return parts.with_leaves(leaves)

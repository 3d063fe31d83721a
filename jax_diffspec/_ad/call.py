"""One call of a transform: take the arguments apart, let JAX differentiate, and put back.

JAX differentiates only trees of arrays, and a user's tree may hold anything. So a call such as
`grad(fun)(tree)` has four steps, which `transform_of` runs and this file gives in order:

1. `take_arguments_apart` finds the tangent buffers of each differentiated argument.
2. `Call` prepares what JAX gets in the place of each argument: those buffers alone.
3. JAX differentiates `Call.wrap(fun)`, which rebuilds the trees around the buffers and runs `fun`.
4. `Call.put_back` turns the arrays that JAX returns into derivatives in the user's classes.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp

from .._declare.field_roles import Role
from .._declare.frameworks import (
    Arguments,
    Changes,
    refuse_foreign_argnums,
    refuse_shared_parameters,
    traits_of,
)
from .._declare.leaf_kinds import Kind, is_complex, shape_of
from .._declare.types import Buffer, DType, PyTree, Selector, Shape
from .._jax_tools.varying import without_value
from .._tree.parts import Parts, take_apart
from .._tree.spaces.conversion import output_buffers
from .._tree.training import narrow, refuse_lost_marks
from .carrier import Carrier, carry
from .liveness import refuse_dropped_outputs

Argnums: TypeAlias = int | Sequence[int]
Function: TypeAlias = Callable[..., PyTree]
JaxTransform: TypeAlias = Callable[..., Function]  # such as `jax.grad`
Options: TypeAlias = dict[str, Any]  # keyword arguments for JAX's transform

# The kinds of leaves that one or another of JAX's transforms accepts.
FLOATS = frozenset({Kind.FLOAT, Kind.OTHER_JAX_TYPE})
NUMBERS = FLOATS | {Kind.INTEGER, Kind.FLOAT0}
JAX_TYPES = NUMBERS | {Kind.KEY}

OUTPUT = -1  # the owner of the `Buffers` that stand for the function's output


class Mode(NamedTuple):
    """How one transform differs from the others.

    Attributes:
        inputs: the kinds of leaves that JAX's own transform accepts in an argument.
        outputs: the kinds that it accepts in the output. It is empty for `grad`, whose output is a
            scalar that JAX checks itself.
        order: how many times the transform differentiates.
        filler_dtype: JAX's Jacobians refuse a tree with no arrays, so for them a tree with no
            tangent buffer is given one empty array of this dtype, the filler.
    """

    inputs: frozenset[Kind]
    outputs: frozenset[Kind] = frozenset()
    order: int = 1
    filler_dtype: DType | None = None

    @property
    def has_scalar_output(self) -> bool:
        """Whether it is a gradient, and no Jacobian or linear map."""
        return not self.outputs


@dataclasses.dataclass(frozen=True)
class Buffers:
    """What JAX sees in the place of one tree: the tangent buffers of that tree.

    JAX returns a derivative in the form of its input, so derivatives come back as `Buffers` too. In
    a Jacobian, each of the output's `arrays` is in turn the `Buffers` of an input.
    """

    arrays: list[Buffer]
    owner: int  # the position of an argument, or OUTPUT

    def without_filler(self, parts: Parts) -> list[Buffer]:
        """A new list with one array for each buffer of `parts`, which is the owner's tree."""
        return self.arrays[: len(parts.chosen)]


jax.tree_util.register_dataclass(Buffers, ["arrays"], ["owner"])


def transform_of(
    jax_transform: JaxTransform,
    mode: Mode,
    fun: Function,
    argnums: Argnums,
    has_aux: bool,
    keep_structure: bool,
    wrt: Selector | None,
    options: Options,
) -> Function:
    """`jax_transform(fun)`, such as `jax.grad(fun)`, on the tangent buffers alone."""
    is_forward_mode = jax_transform in (jax.jacfwd, jax.hessian)

    @like_jaxs_own(jax_transform, fun, argnums, has_aux, options)
    def transformed(*args: PyTree, **kwargs: PyTree) -> PyTree:
        inputs = take_arguments_apart(args, argnums, wrt)
        call = Call(args, kwargs, inputs, mode, has_aux)
        if is_forward_mode:
            _refuse_complex_inputs(inputs.values(), options["holomorphic"])
        differentiated = jax_transform(call.wrap(fun), argnums, has_aux=call.has_extras, **options)
        with call.changes.watching():
            result = differentiated(*call.for_jax)
            return call.put_back(result, keep_structure)

    return transformed


def like_jaxs_own(
    jax_transform: JaxTransform, fun: Function, argnums: Argnums, has_aux: bool, options: Options
) -> Callable[[Function], Function]:
    """Checks the options now, and gives a decorator that copies JAX's name and docstring."""
    refuse_foreign_argnums(argnums)
    never_called = jax_transform(fun, argnums, has_aux=has_aux, **options)
    return functools.wraps(never_called, updated=())


def take_arguments_apart(
    args: Sequence[PyTree], argnums: Argnums, wrt: Selector | None = None
) -> dict[int, Parts]:
    """The differentiated arguments by position, each with the buffers chosen that are to move."""
    inputs = all_tangents_of(args, argnums)
    narrowed = narrow(list(inputs.values()), wrt, one_mask_each=is_several(argnums))
    return dict(zip(inputs, narrowed, strict=True))


def all_tangents_of(args: Sequence[PyTree], argnums: Argnums) -> dict[int, Parts]:
    """The same with every tangent buffer chosen, for where a given tangent says what moves."""
    numbers: Any = argnums if is_several(argnums) else [argnums]
    inputs = {}
    for position in _positions(numbers, len(args)):
        inputs[position] = take_apart(args[position], f"argument {position}")
        refuse_lost_marks(inputs[position])
    return inputs


def is_several(argnums: Argnums) -> TypeGuard[Sequence[int]]:
    """Whether `argnums` is a sequence. An array with no axes looks iterable, but is one number."""
    return isinstance(argnums, Iterable) and getattr(argnums, "ndim", 1) > 0


def _positions(argnums: Iterable[int], count: int) -> list[int]:
    """The argument numbers, counted from the front. One out of range is left for JAX to refuse."""
    positions = []
    for number in map(operator.index, argnums):
        if -count <= number < count:
            positions.append(number % count)
    if len(set(positions)) < len(positions):
        raise TypeError(f"argnums gives {positions}, with a repeat. Name each only once.")
    return positions


class Call:
    """The arguments of one call, as the user's function sees them and as JAX does.

    Attributes:
        inputs: the differentiated arguments, taken apart, by position.
        passes_as_is: whether JAX accepts all the inputs as they are. It then gets them unchanged,
            so that its result and its errors are exactly those of its own transform.
        for_jax: the arguments for JAX. Each input is there as it is or as `Buffers`. Each other
            argument is `None`, and reaches the function without passing through JAX.
        changes: what the function changes in the mutable objects among the arguments.
        has_extras: whether more than a scalar comes out of the function: an aux, a tree, or
            changed variables. JAX then gets a `Carrier` of these extras as its aux.
        output: the function's output, taken apart, with shapes in the place of its buffers. It is
            set by `unpack`, and only if JAX got the output as `Buffers`.
    """

    output: Parts

    def __init__(
        self,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        inputs: dict[int, Parts],
        mode: Mode,
        has_aux: bool,
        may_pass_as_is: bool = True,
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        self.mode = mode
        self.has_aux = has_aux

        self.passes_as_is = may_pass_as_is and _jax_accepts(inputs.values(), mode.inputs)
        self.for_jax: list[PyTree] = [None] * len(args)
        for position, parts in inputs.items():
            if self.passes_as_is:
                self.for_jax[position] = args[position]
            else:
                _refuse_undifferentiable(parts, mode.inputs)
                self.for_jax[position] = _as_buffers(parts.buffers, position, mode)

        with_mutables = self._arguments_with_mutables()
        refuse_shared_parameters(with_mutables, inputs)
        self.changes = Changes(with_mutables)
        self.has_extras = bool(has_aux or not mode.has_scalar_output or with_mutables)

    def _arguments_with_mutables(self) -> Arguments:
        """The inputs that hold a mutable object anywhere, and the other arguments that are one."""
        with_mutables: Arguments = {}
        for key, argument in (*enumerate(self.args), *self.kwargs.items()):
            if key in self.inputs:
                has_mutables = self.inputs[key].plan.has_mutables
            else:
                has_mutables = traits_of(type(argument)).is_mutable
            if has_mutables:
                with_mutables[key] = argument
        return with_mutables

    def wrap(self, fun: Function) -> Function:
        """The function that JAX differentiates. It takes arguments in the form of `for_jax`."""

        def wrapped(*from_jax: PyTree) -> PyTree:
            args = list(self.args)
            for position, parts in self.inputs.items():
                if self.passes_as_is:
                    args[position] = from_jax[position]
                else:
                    buffers = from_jax[position].without_filler(parts)
                    args[position] = parts.perturbed(buffers)
            if self.has_extras:
                return self._run_with_extras(fun, args, from_jax)
            return fun(*args, **self.kwargs)

        # JAX shows these names in its messages and profiles.
        wrapped.__name__ = str(getattr(fun, "__name__", "fun"))
        wrapped.__qualname__ = str(getattr(fun, "__qualname__", "fun"))
        return wrapped

    def _run_with_extras(
        self, fun: Function, args: list[PyTree], from_jax: Sequence[PyTree]
    ) -> tuple[PyTree, Carrier]:
        """Runs `fun`. Gives the output for JAX to differentiate, and the extras for `unpack`."""
        arguments: Arguments = dict(enumerate(args))
        arguments.update(self.kwargs)
        arguments.update(self.changes.enter(arguments))
        positional = [arguments[position] for position in range(len(args))]
        keywords = {name: arguments[name] for name in self.kwargs}
        result = fun(*positional, **keywords)

        output, aux = _split_off_aux(result, self.has_aux)
        changed = self.changes.leave()
        extras = [
            take_apart(aux, "the aux output", Role.CONSTANT),
            take_apart(changed, "the aux output", Role.CONSTANT),
        ]
        if self.mode.has_scalar_output:
            return output, carry(*extras)

        parts = take_apart(output, "the output")
        if self.passes_as_is and _jax_accepts([parts], self.mode.outputs):
            return output, carry(*extras)

        # JAX gets only the output's tangent buffers. The rest of it travels with the extras.
        _refuse_undifferentiable(parts, self.mode.outputs)
        arrays = output_buffers(parts, self.mode.order)
        refuse_dropped_outputs(parts, from_jax)
        rest_of_output = parts.with_buffers(map(without_value, parts.buffers))
        return _as_buffers(arrays, OUTPUT, self.mode), carry(*extras, rest_of_output)

    def put_back(self, result: PyTree, keep_structure: bool, lead: Shape = ()) -> PyTree:
        """JAX's result, with a derivative in the user's classes in the place of each `Buffers`.

        Each transform nests values, derivatives and extras in tuples in its own way, such as
        `((value, extras), gradient)`, so this walks through the tuples. Inside a Jacobian, `lead`
        has the axes that the enclosing buffers put in front of each block.
        """
        if type(result) is Buffers:
            return self._derivative(result, keep_structure, lead)
        if type(result) is not tuple:
            return result
        for index, item in enumerate(result):
            if type(item) is Carrier:
                return self._put_back_beside_extras(result, index, keep_structure, lead)
        return tuple([self.put_back(item, keep_structure, lead) for item in result])

    def _put_back_beside_extras(
        self, result: tuple[PyTree, ...], index: int, keep_structure: bool, lead: Shape
    ) -> PyTree:
        """`put_back` for a tuple with the extras at `index`. The user's aux takes their place."""
        # The extras are unpacked first, since a Jacobian needs the `output` that they bring.
        aux = self.unpack(result[index])
        others = result[:index] + result[index + 1 :]
        items = [self.put_back(item, keep_structure, lead) for item in others]
        if self.has_aux:
            items.insert(index, aux)
        # With no aux, JAX made a tuple of a single item only to return the extras beside it.
        return items[0] if len(items) == 1 else tuple(items)

    def _derivative(self, buffers: Buffers, keep_structure: bool, lead: Shape) -> PyTree:
        """The derivative that `buffers` holds, in the classes of the tree that owns them."""
        parts = self.output if buffers.owner == OUTPUT else self.inputs[buffers.owner]
        arrays = buffers.without_filler(parts)
        if self.mode.has_scalar_output:
            return parts.derivative(arrays, keep_structure)

        # A Jacobian nests a whole derivative in the place of each buffer.
        for number, primal in enumerate(parts.buffers):
            arrays[number] = self.put_back(arrays[number], keep_structure, lead + shape_of(primal))
        return parts.derivative(arrays, keep_structure, lead)

    def unpack(self, extras: Carrier) -> PyTree:
        """Writes the function's changes into the arguments, sets `output`, and gives the aux."""
        aux, changed, *rest_of_output = extras.unpack()
        self.changes.keep(changed.whole())
        if rest_of_output:
            self.output = rest_of_output[0]
        return aux.whole()


def _jax_accepts(trees: Iterable[Parts], accepted: frozenset[Kind]) -> bool:
    """Whether JAX's own transform would treat the trees as this package does."""
    for parts in trees:
        if not parts.plan.is_plain or parts.left_out or not parts.plan.kinds <= accepted:
            return False
    return True


def _as_buffers(arrays: list[Buffer], owner: int, mode: Mode) -> Buffers:
    if not arrays and mode.filler_dtype is not None:
        arrays = [jnp.zeros(0, mode.filler_dtype)]
    return Buffers(arrays, owner)


def _split_off_aux(result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    """The output and the aux in what the user's function returned. With no aux, that is `None`."""
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "with has_aux=True the function must return a two-element tuple (output, aux), but "
            f"it returned a {type(result).__name__}. Return a pair, or drop has_aux."
        )
    output, aux = result
    return output, aux


def _refuse_undifferentiable(parts: Parts, accepted: frozenset[Kind]) -> None:
    """Refuses a tree with a faulty tangent field and, as JAX would, one with no float at all."""
    kinds = parts.checked().plan.kinds
    if Kind.FLOAT in kinds or Kind.NO_TANGENT in kinds or kinds <= accepted:
        return
    is_accepted = [node.kind in accepted for node in parts.plan.leaves]
    position = is_accepted.index(False)
    leaf = parts.leaves[position]
    kind = parts.plan.leaves[position].kind
    raise TypeError(
        f"{parts.label} has no tangent buffer: {parts.place(position)} is "
        f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({kind}), and no leaf is float or complex. "
        "Convert it to a float (3.0, not 3), or leave it out of what is differentiated."
    )


def _refuse_complex_inputs(inputs: Iterable[Parts], holomorphic: bool) -> None:
    """Refuses the complex buffers that forward mode cannot take.

    JAX refuses them too, but the cure that it names, `holomorphic=True`, fails beside a real buffer
    or for a real loss.
    """
    complex_places = []
    has_real_buffer = False
    for parts in inputs:
        for position in parts.chosen:
            if is_complex(parts.leaves[position]):
                complex_places.append(parts.place(position))
            else:
                has_real_buffer = True
    if complex_places and (has_real_buffer or not holomorphic):
        raise TypeError(
            f"{complex_places[0]} is complex, and forward mode takes that only with "
            "holomorphic=True, for a holomorphic function whose inputs are all complex. Otherwise "
            "differentiate by the real vector of jax_diffspec.ravel, through its unravel."
        )

"""An optax transformation that sees tangent buffers only."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .._classes.no_tangent import NoTangent
from .._core.forms import unmarked
from .._core.given import read
from .._core.leaves import shape_of
from .._core.parts import Parts
from .._core.plan import Branch, Chart, Node
from .._core.selection import parameters

if TYPE_CHECKING:
    import optax


def wrap_optimizer(
    optimizer: optax.GradientTransformation, wrt: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax optimizer see, and keep state for, tangent buffers only.

    The optimizer sees the parameters' tree with a dict of tangent fields for each registered
    class, and `None` for other constants. Its updates hold `NoTangent` in every other slot, so
    both `jax_diffspec.apply_updates` and `optax.apply_updates` leave those alone.

    Args:
        optimizer: any optax transformation.
        wrt: narrows it to some tangent buffers, as for `grad`.

    Returns:
        An optax transformation of the user's own parameters and gradients.

    Examples:
        >>> import optax
        >>> A = SparseMatrix.fromdense(jnp.eye(2))
        >>> optimizer = jds.wrap_optimizer(optax.sgd(0.25))
        >>> updates, state = optimizer.update(jds.grad(SparseMatrix.sum)(A), optimizer.init(A), A)
        >>> print(jds.apply_updates(A, updates).data)
        [0.75 0.75]
    """
    try:
        import optax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "wrap_optimizer needs optax, an optional extra. Run: pip install optax"
        ) from error
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> Any:
        view = _View(parameters(params, "params", wrt))
        return inner.init(view.bare(view.parts.buffers))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        source, label = (updates, "the gradient") if params is None else (params, "params")
        view = _View(parameters(source, label, wrt))
        if "grad" in extra:
            extra["grad"] = view.read(extra["grad"], "grad=")
        for name in extra.keys() & {"value_fn", "obj_fn"}:
            extra[name] = view.on_bare(extra[name])
        gradient = view.read(updates, "the gradient")
        if gradient is None:  # nothing trains, and optax would take that for missing parameters
            return view.parts.derivative([], keep_structure=False), state
        if params is None:
            _check_state(state, jax.eval_shape(inner.init, gradient))
        bare_params = None if params is None else view.bare(view.parts.buffers)
        steps, state = inner.update(gradient, state, bare_params, **extra)
        return view.parts.derivative(view.buffers(steps), keep_structure=False), state

    return optax.GradientTransformationExtraArgs(init, update)


class _View:
    """The bare tree that the optimizer sees. Its key paths are the parameters' own."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.numbers = {position: n for n, position in enumerate(parts.chosen)}
        self.order, self.treedef = jax.tree.flatten(self._numbered(parts.plan.root))

    def _numbered(self, node: Node) -> Any:
        node = node.tangent if isinstance(node, Chart) else node
        if not isinstance(node, Branch):
            return self.numbers.get(node.span.start)
        fields = {}
        for position, child in enumerate(node.children):
            if node.spec is None or any(i in self.numbers for i in child.span):
                fields[position] = self._numbered(child)
        if node.form.spec is None:
            return unmarked(node.form).build(self.parts.statics[node.number], list(fields.values()))
        return {node.form.names[i]: field for i, field in fields.items() if node.spec} or None

    def bare(self, buffers: list[Any]) -> Any:
        return jax.tree.unflatten(self.treedef, [jnp.asarray(buffers[n]) for n in self.order])

    def buffers(self, bare: Any) -> list[Any]:
        by_number = dict(zip(self.order, jax.tree.leaves(bare), strict=True))
        return [by_number[n] for n in range(len(by_number))]

    def read(self, gradient: Any, what: str) -> Any:
        buffers = read(self.parts, gradient, what)
        for path, buffer in zip(self.parts.paths, buffers, strict=True):
            if buffer is NoTangent:
                raise ValueError(
                    f"{what} has NoTangent at {path!r}, which the optimizer trains, so weight "
                    "decay or momentum would move it. Give wrap_optimizer the same wrt= as the "
                    "gradient, or freeze the field."
                )
        return self.bare(buffers)

    def on_bare(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())  # a line search reads the signature
        def wrapped(bare: Any, *args: Any, **kwargs: Any) -> Any:
            return function(self.parts.perturbed(self.buffers(bare)), *args, **kwargs)

        return wrapped


def _check_state(state: Any, fitting: Any) -> None:
    """With no parameters to compare it with, a gradient could broadcast against the state."""
    held = dict(jax.tree_util.tree_leaves_with_path(state))
    for path, leaf in jax.tree_util.tree_leaves_with_path(fitting):
        if shape_of(held.get(path, leaf)) != shape_of(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(
                f"the gradient for the state at {name!r} has shape {shape_of(leaf)}, but the state "
                f"has {shape_of(held[path])}. Nothing is broadcast: give the parameter's shape."
            )

"""What an editor shows for the public functions. `make lint` checks it with mypy and pyright."""

import dataclasses
from typing import Any, assert_type

import jax

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, block, kron, solve

# pyright: reportUnnecessaryTypeIgnoreComment=true


@jds.register(tangent="data", static=["size"])
@dataclasses.dataclass
class Vector:
    data: jax.Array
    size: int


@jds.register
@dataclasses.dataclass(kw_only=True)
class Layer:
    indices: jax.Array = jds.field("structure")
    weights: jax.Array
    size: int = jds.field("static", default=3)
    scale: float = jds.field(constraint=jds.constraints.positive, default=1.0)


def loss(v: Vector, *, scale: float) -> jax.Array:
    return scale * v.data.sum()


def loss_and_label(v: Vector) -> tuple[jax.Array, str]:
    return v.data.sum(), "label"


def check(x: jax.Array, A: SparseMatrix) -> None:
    v = assert_type(Vector(x, size=3), Vector)
    assert_type(jds.register(Vector, tangent="data"), type[Vector])
    assert_type(jds.grad(loss_and_label, has_aux=True)(v), tuple[Any, str])
    assert_type(jds.value_and_grad(loss_and_label, has_aux=True)(v)[0], tuple[jax.Array, str])
    assert_type(jds.vjp(loss_and_label, v, has_aux=True)[2], str)
    assert_type(jds.apply_updates(jds.freeze(v), jds.grad(loss)(v, scale=2.0)), Vector)
    assert_type(jds.ravel(v)[1](x), Vector)
    assert_type(jds.ravel(v, constraints={"data": jds.constraints.only(0)})[1].names, list[str])
    assert_type(jds.log_jacobian(*jds.partition(v)), jax.Array)
    assert_type(block([[abs(A) * A**2, None], [x, kron(A, A)]]), SparseMatrix)
    assert_type(solve(A.T, A @ x), jax.Array)
    assert_type(Layer(weights=x, indices=x).size, int)
    assert_type(jds.register(Layer, constant="weights"), type[Layer])
    assert_type(jds.freeze({"w": x}, "**.w", lambda path, leaf: True), dict[str, jax.Array])
    # Each of these must be reported: an ignore that is not needed is an error.
    Vector(x)  # type: ignore[call-arg]
    Layer(indices=x)  # type: ignore[call-arg]
    jds.field("fixed")  # type: ignore[arg-type]
    jds.grad(loss)(v)  # type: ignore[call-arg]
    jds.hessian(loss)(x, scale=2.0)  # type: ignore[arg-type]

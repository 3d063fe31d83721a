"""Derivatives of each feature under JAX's transforms, against plain JAX on bare arrays."""

import jax
import pytest
from compositions import FEATURES, Program, check, draw
from support import around_shard_map


@pytest.fixture(autouse=True)
def _double_precision():
    """For the whole process, since a callback may run on a thread that no context reaches."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with around_shard_map():
        yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "program",
    [
        Program("host rule", ("scan", "grad", "jvp")),
        Program("host rule", ("scan", "grad", "vmap", "grad", "grad")),
        Program("linear rule", ("grad", "jvp")),
        Program("linear rule", ("grad", "grad")),
        Program("solver's rule", ("grad", "grad")),
        Program("solver's rule", ("scan", "grad", "grad", "grad")),
        Program("guarded backward rule", ("vmap", "scan", "grad", "grad")),
        Program("linear rule", ("vmap", "grad", "grad", "grad")),
        Program("linear rule", ("grad", "jit", "vmap", "jvp")),
        Program("backward rule", ("scan", "grad", "grad")),
        Program("backward rule", ("scan", "own on devices", "grad", "grad")),
        Program("point in a rule", ("grad", "own on devices")),
        Program("point from a backward rule", ("own on devices", "grad")),
        Program("orthogonal", ("scan", "grad", "jvp", "jvp")),
        Program("tied step", ("shared on devices", "grad")),
        Program("rows", ("own on devices", "jvp")),
    ],
    ids=str,
)
def test_where_jax_would_lose_a_rule_or_mix_up_devices(program):
    check(program)


@pytest.mark.parametrize("seed", range(len(FEATURES)))
def test_a_random_program_for_each_feature(seed):
    check(draw(seed, most_derivatives=2))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 190, len(FEATURES)))
@pytest.mark.sweep
def test_more_random_programs(first):
    for seed in range(first, first + len(FEATURES)):
        check(draw(seed))
    jax.clear_caches()

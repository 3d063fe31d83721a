import gc
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Compiling tiny programs is most of the suite's time, and XLA's older emitters do it faster.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(autouse=True, scope="session")
def _compile_quickly(tmp_path_factory):
    """JAX's leak checker turns its caches off, so each eager operation would compile anew."""
    if jax.config.jax_check_tracer_leaks:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_runtest_setup():
    # The leak checker collects garbage after many traces. This keeps older objects out of that.
    gc.freeze()

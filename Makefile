PYTHON ?= python3
# The newest JAX needs Python 3.12. Under pyenv, the variable selects an installed one.
PYTHON_NEWEST ?= PYENV_VERSION=3.12 python3.12
TESTS ?= tests
WORKERS ?= auto
# The examples start many interpreters, and each would compile all of JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

# Rank promotion and warnings are errors. LEAKS=1 adds JAX's tracer-leak checker, which is slow.
LEAKS ?= 0
PYTEST = JAX_NUMPY_RANK_PROMOTION=raise JAX_CHECK_TRACER_LEAKS=$(LEAKS) \
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(<D)/bin/python -m pytest -q -rfEs -n $(WORKERS) -W error

.PHONY: demo test test-slow test-oldest test-middle test-newest test-versions test-flax lint docs benchmarks clean

demo: .venv/has-plot
	.venv/bin/python examples/sparse/fit.py

# pytest obeys the last -m, so one in TESTS must come after ours.
test: .venv/has-test .venv/has-peers
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: .venv/has-test .venv/has-peers
	$(PYTEST) -m slow $(TESTS)

# An empty XLA_FLAGS keeps XLA's default emitters, which tests/conftest.py would trade for speed.
test-oldest test-middle test-newest: test-%: .venv-%/ready
	XLA_FLAGS= $(PYTEST) $(TESTS)

test-versions: test-oldest test-middle test-newest

test-flax: .venv-flax/ready
	$(<D)/bin/python -c "import flax.nnx"  # or else its tests would skip
	$(PYTEST) -m nnx $(TESTS)

lint: .venv/has-test .venv/has-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/mypy tests/signatures.py
	.venv/bin/pyright --pythonpath .venv/bin/python tests/signatures.py

docs: .venv/has-docs
	.venv/bin/mkdocs build --strict

benchmarks: .venv/has-test .venv/has-peers
	for name in overhead scaling patterns training rows fit reliability batch sparse graphs vectors tuning product eager solve eigen; do .venv/bin/python benchmarks/$$name.py || exit; done
	.venv/bin/python benchmarks/eigen.py --kinds
	.venv/bin/python benchmarks/eigen.py --large
	.venv/bin/python benchmarks/sparse.py --scale --rounds 5

clean:
	rm -rf .venv .venv-* build dist site *.egg-info

# uv comes from pip, and makes the other installs quick.
UV = UV_NATIVE_TLS=1 .venv/bin/uv pip install --quiet

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/has-%: setup.cfg | .venv/bin/uv
	$(UV) --python .venv -e ".[$*]"
	touch $@

COMMA = ,
# Each lower bound in setup.cfg, as an exact version. Those after the test extra are not installed.
JAX_oldest = $(shell sed -n '/^peers/q; s/>=/==/p' setup.cfg | grep '^ ')
JAX_middle = jax==0.10.2 jaxlib==0.10.2
JAX_newest = --upgrade jax jaxlib
# Flax 0.12.12 does not import on JAX 0.12.2.
JAX_flax = --upgrade flax "jax<0.12.2" "jaxlib<0.12.2"

.venv-%/ready: setup.cfg | .venv/bin/uv
	$(if $(filter newest flax,$*),$(PYTHON_NEWEST),$(PYTHON)) -m venv --without-pip $(@D)
	$(UV) --python $(@D) -e ".[test$(if $(filter oldest flax,$*),,$(COMMA)peers)]" $(JAX_$*)
	touch $@

"""Whole fits, against certified answers, lmfit, SciPy and simulation."""

import dataclasses
import gc
import inspect
import pickle
import weakref

import diffrax
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optax
import pytest
import scipy.optimize
from absl.testing import parameterized
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from support import REGRESSIONS, certified, compilations, lenient, x64

import jax_diffspec as jds
from jax_diffspec import constraints as c
from jax_diffspec.fit import ConvergenceError, least_squares

X = np.linspace(0, 1, 50)
SCIPY_TAKES_A_CALLBACK = "callback" in inspect.signature(scipy.optimize.least_squares).parameters
NOISE = np.random.default_rng(0).normal(size=50)


def line(p, y):
    # A copy, since JAX remembers the precision in which it first met an array.
    return p["a"] * X.copy() + p["c"] - y


def linear_fit(y, sigma=None):
    """The values and the errors of a slope and an offset, by the normal equations."""
    design = np.stack([X, np.ones(50)], 1)
    values, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
    variance = squares / 48 if sigma is None else sigma**2
    return values, np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())


class DoubleTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(x64())


class CertifiedTest(DoubleTest):
    @parameterized.parameters(*REGRESSIONS)
    def test_from_both_starts_and_with_bounds(self, name):
        (far, near, values, deviations), x, y = certified(name)
        model, within = REGRESSIONS[name]
        for start, bounds in [(far, None), (near, None), (near, {"**": c.positive} | within)]:
            params = {f"b{n}": b for n, b in enumerate(start, 1)}
            fit = least_squares(lambda p, x, y: model(x, **p) - y, params, x, y, constraints=bounds)
            assert_allclose([fit.params[b] for b in params], values, 1e-6)
            assert_allclose([fit.errors[b] for b in params], deviations, 1e-4)


@jds.register
@dataclasses.dataclass(frozen=True)
class Peak:
    height: float
    centre: float
    width: float = jds.field(constraint=c.positive)


def spectra(peaks, xp=jnp):
    x = np.linspace(0, 10, 1000)
    bumps = [[h * xp.exp(-(((x - m) / w) ** 2) / 2) for h, m, w in row] for row in peaks]
    return xp.stack([sum(row) for row in bumps])


class GlobalFitTest(DoubleTest):
    def setUp(self):
        super().setUp()
        truth = [[(1 + i + j, 2.5 + 2 * j + i / 9, 0.5) for j in range(3)] for i in range(5)]
        truth[0][1] = (2.0, 2.5 + 2.0, 0.5)
        self.y = spectra(truth, np) + np.random.default_rng(1).normal(0, 0.1, (5, 1000))
        self.start = [[Peak(2.0, 2.6 + 2 * j, 0.7) for j in range(3)] for _ in range(5)]
        self.within = {
            "**.width": c.shared(),
            "0.1.centre": c.derived(lambda p: p[0][0].centre + 4 * p[3][2].width),
        }

    def residuals(self, params):
        return spectra([[(p.height, p.centre, p.width) for p in row] for row in params]) - self.y

    def by_lmfit(self):
        theirs = lmfit.Parameters()
        theirs.add("width_0_0", 0.7, min=0)
        for i, j in np.ndindex(5, 3):
            theirs.add_many((f"height_{i}_{j}", 2.0), (f"centre_{i}_{j}", 2.6 + 2 * j))
        theirs["centre_0_1"].set(expr="centre_0_0 + 4 * width_0_0")
        theirs.add("area", expr="height_2_1 * width_0_0 * sqrt(2 * pi)")

        def residuals(p):
            p = p.valuesdict()
            peaks = [(p[f"height_{i}_{j}"], p[f"centre_{i}_{j}"]) for i, j in np.ndindex(5, 3)]
            peaks = np.c_[peaks, np.full(15, p["width_0_0"])].reshape(5, 3, 3)
            return (spectra(peaks, np) - self.y).ravel()

        return lmfit.minimize(residuals, theirs, xtol=1e-13, ftol=1e-13)

    @pytest.mark.filterwarnings("ignore:::lmfit", "ignore:::uncertainties")
    def test_it_agrees_with_lmfit(self):
        fit, theirs = (
            least_squares(self.residuals, self.start, constraints=self.within),
            self.by_lmfit(),
        )

        def twin(path):
            i, j, name = path.split(".")
            return theirs.params["width_0_0" if name == "width" else f"{name}_{i}_{j}"]

        values = jds.split(fit.params)[0]
        self.assertEqual(list(values), list(fit.errors))
        assert_allclose([*values.values()], [twin(path).value for path in values], 1e-6)
        assert_allclose([*fit.errors.values()], [twin(path).stderr for path in values], 1e-4)
        area = fit.error_of(lambda p: p[2][1].height * p[2][1].width * np.sqrt(2 * np.pi))
        assert_allclose(area, theirs.params["area"].stderr, 1e-4)
        order = [theirs.var_names.index(twin(name).name) for name in fit.names]
        scales = np.outer(*[np.sqrt(fit.covariance.diagonal())] * 2)
        assert_allclose(fit.covariance / scales, theirs.covar[order][:, order] / scales, atol=1e-4)
        assert_allclose((fit.chi_square, fit.degrees_of_freedom), (theirs.chisqr, theirs.nfree))
        self.assertRegex(str(fit), r"0\.1\.centre +4\.\d+ +0\.\d+  derived\n")
        self.assertRegex(str(fit), r"4\.2\.width +0\.\d+ +0\.\d+  shared with 0\.0\.width\n")

    @pytest.mark.slow
    def test_the_same_constraints_train(self):
        adam = optax.adam(optax.cosine_decay_schedule(0.05, 800))
        optimizer = jds.wrap_optimizer(adam, constraints=self.within)

        def step(_, run):
            g = jds.grad(lambda p: jnp.sum(self.residuals(p) ** 2))(run[0])
            updates, state = optimizer.update(g, run[1], run[0])
            return jds.apply_updates(run[0], updates), state

        params, _ = jax.lax.fori_loop(0, 800, step, (self.start, optimizer.init(self.start)))
        self.assertLen({float(peak.width) for row in params for peak in row}, 1)
        assert_allclose(params[0][1].centre, params[0][0].centre + 4 * params[0][0].width, 1e-14)
        best = least_squares(self.residuals, self.start, constraints=self.within).params
        assert_allclose(jax.tree.leaves(params), jax.tree.leaves(best), 1e-3)


@jds.register_tangent_space(
    zero=lambda x: jnp.zeros(3),
    retract=lambda x, t: Turn(x.matrix @ jax.scipy.linalg.expm(jnp.cross(jnp.eye(3), t[None]))),
    batch_shape=lambda x: (),
)
@dataclasses.dataclass
class Turn:
    matrix: jax.Array


class EdgesTest(DoubleTest):
    @parameterized.parameters(0.0, 0.5, 1.0)
    def test_bounds(self, start):
        options = {"constraints": {"c": c.between(0, 1)}, "absolute_sigma": True}
        for offset, expected in [(0.05, 0.05), (-0.01, 0), (0.0, 0), (3.0, 1)]:
            fit = least_squares(
                lambda p, y: line(p, y) / 0.1, {"a": 1.0, "c": start}, 2 * X + offset, **options
            )
            assert_allclose(fit.params["c"], expected, 1e-8)
            assert_allclose(fit.errors["c"], linear_fit(NOISE, 0.1)[1][1])
            self.assertEqual("from 0 to 1, at the bound" in str(fit), offset != 0.05)

    @parameterized.parameters(0.0, 1e-30)
    def test_every_start_is_at_zero_or_near_it(self, start):
        y = 1e9 * (2 * X + 1 + NOISE / 10)
        fit = least_squares(line, {"a": start, "c": start}, y, constraints={"**": c.positive})
        assert_allclose([*fit.params.values()], linear_fit(y)[0], 1e-7)

    def test_an_entry_that_the_data_cannot_tell(self):
        y, start = 2 * X + 1 + NOISE / 10, {"a": 1.0, "b": 3e-7, "c": 0.0, "unused": 5.0}
        fit = least_squares(lambda p: line({"a": p["a"] * p["b"], "c": p["c"]}, y), start)
        values, errors = linear_fit(y)
        errors *= np.sqrt(48 / 46)
        assert_allclose([fit.params["a"] * fit.params["b"], fit.params["c"]], values, 1e-7)
        assert_allclose([*fit.errors.values()], [np.inf, np.inf, errors[1], np.inf])
        assert_allclose(fit.covariance, np.diag([np.inf, np.inf, errors[1] ** 2, np.inf]))
        assert_allclose(fit.error_of(lambda p: [p["a"] * p["b"], p["a"]]), [errors[0], np.inf])
        self.assertEqual(str(fit).count("not determined"), 3)

    def test_as_many_residuals_as_parameters(self):
        for absolute, error in [(True, 0.25), (False, np.inf)]:
            fit = least_squares(lambda x: x**2 - 4, 1.0, absolute_sigma=absolute)
            assert_allclose([fit.params, fit.errors[""]], [2, error])

    def test_a_complex_impedance(self):
        omega = np.logspace(1, 5, 50)

        def model(z, capacity):
            return z + 1 / (1e-2 + 1j * omega * capacity)

        y = model(20 + 5j, 1e-5) + NOISE + 1j * NOISE[::-1]
        fit = least_squares(lambda p: {"z": model(**p) - y}, {"capacity": 3e-5, "z": 0j})
        values, covariance = scipy.optimize.curve_fit(
            lambda _, k, a, b: model(a + 1j * b, k * 1e-5).view(float),
            None,
            y.view(float),
            xtol=1e-13,
        )
        values, errors = (x * [1e-5, 1, 1] for x in (values, np.sqrt(covariance.diagonal())))
        self.assertEqual(
            (fit.names, fit.degrees_of_freedom), (["capacity", "z.real", "z.imag"], 97)
        )
        for ours, theirs in [(fit.params, values), (fit.errors, errors)]:
            assert_allclose([ours["capacity"], ours["z"].real, ours["z"].imag], theirs, 1e-4)
        assert_allclose(fit.error_of(lambda p: 2 * p["z"]), 2 * fit.errors["z"])

    @parameterized.parameters(
        {"loss": "soft_l1", "f_scale": 0.1}, {"method": "lm"}, {"method": "dogbox"}
    )
    def test_scipys_options(self, **options):
        y = 2 * X + 1 + NOISE / 10 + 5 * (np.arange(50) % 17 == 0)
        fit = least_squares(line, {"a": 1.0, "c": 0.0}, y, **options)
        values, covariance = scipy.optimize.curve_fit(
            lambda x, a, c: a * x + c, X, y, ftol=1e-14, **{"method": "trf"} | options
        )
        assert_allclose([*fit.params.values()], values, 1e-5)
        if "loss" not in options:  # test_losses.py has the errors under a robust one
            assert_allclose(fit.covariance, covariance, 1e-4)

    @pytest.mark.skipif(not SCIPY_TAKES_A_CALLBACK, reason="this SciPy has no such option")
    def test_a_callback_sees_natural_units(self):
        seen = []
        fit = least_squares(line, {"a": 500.0, "c": 0.01}, X + NOISE, callback=seen.append)
        assert_allclose(seen[-1], [*fit.params.values()])

    def test_freezing_wrt_and_only(self):
        y, start = 2 * X + 1 + NOISE / 10, {"w": jnp.array([1.0, 7.0, 0.0]), "k": 1.0, "z": 0.0}
        fit = least_squares(
            lambda p: line({"a": p["w"][0] * p["k"], "c": p["w"][2] + p["z"]}, y),
            jds.freeze(start, "k"),
            wrt="w",
            constraints={"w": c.only(np.array([0, 2]), c.positive)},
        )
        (a, offset), errors = linear_fit(y)
        fit = pickle.loads(pickle.dumps(fit))
        self.assertEqual((fit.names, list(fit.errors)), (["w[0]", "w[2]"], ["w"]))
        assert_allclose(fit.params["w"], [a, 7, offset])
        assert_allclose(fit.errors["w"], [errors[0], 0, errors[1]])

    def test_a_tangent_space_has_its_errors_at_the_best_point(self):
        points = np.random.default_rng(0).normal(size=(30, 3)) * [3, 1, 0.2]
        seen = Rotation.from_rotvec([1.2, -0.9, 0.8]).apply(points) + NOISE[:30, None] / 50
        with lenient():
            fit = least_squares(
                lambda x: points @ x.matrix.T - seen, Turn(jnp.eye(3)), absolute_sigma=True
            )
        assert_allclose(
            fit.params.matrix, Rotation.align_vectors(seen, points)[0].as_matrix(), 1e-6
        )
        inertia = np.sum(points**2) * np.eye(3) - points.T @ points
        assert_allclose(fit.covariance, np.linalg.inv(inertia), 1e-5)

    @pytest.mark.slow
    def test_an_ode_with_reverse_mode_only(self):
        def residuals(p, y):
            term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
            times, solver = diffrax.SaveAt(ts=X), diffrax.Tsit5()
            return (
                diffrax.diffeqsolve(term, solver, 0, 1, 0.02, p["a"], p["k"], saveat=times).ys - y
            )

        y, start = 2 * np.exp(-3 * X) + NOISE / 20, {"a": 1.0, "k": 1.0}
        with lenient():
            fit = least_squares(residuals, start, y)
        values, covariance = scipy.optimize.curve_fit(lambda x, a, k: a * np.exp(-k * x), X, y)
        assert_allclose([*fit.params.values()], values, 1e-5)
        assert_allclose(fit.covariance, covariance, 1e-4)

    def test_a_custom_vjp_and_many_residuals(self):
        exp = jax.custom_vjp(jnp.exp)
        exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, g: (y * g,))
        x = np.linspace(0, 1, 1_500_000)  # reverse mode would need as many passes
        y = 2 * np.exp(-3 * x) + np.resize(NOISE, len(x)) / 20
        fit = least_squares(lambda p, x, y: p[0] * exp(-p[1] * x) - y, jnp.ones(2), x, y)
        values, covariance = scipy.optimize.curve_fit(lambda x, a, k: a * np.exp(-k * x), x, y)
        assert_allclose(fit.params, values, 1e-6)
        assert_allclose(fit.covariance, covariance, 1e-4)


SETS = {
    "unit_norm": (np.array([1.0, 0, 0]), np.array([0.0, 0.6, 0.8]), 2),
    "orthogonal": (Rotation.from_rotvec([0.9, 0.5, -1]).as_matrix(), np.eye(3), 3),
    "positive_definite": (np.array([[2.0, 0.7], [0.7, 1]]), np.eye(2), 3),
}


class EitherPrecisionTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_sizes_far_apart(self, double):
        self.enterContext(x64() if double else lenient())
        y = 1.6 * X + 2 + NOISE / 10
        fit = least_squares(
            lambda p: line({"a": p["a"] * 1e19, "c": p["c"] / 1e9}, y),
            {"a": 1e-19, "c": 1e9},
            allow_float32=True,
        )
        for ours, theirs in zip((fit.params, fit.errors), linear_fit(y), strict=True):
            assert_allclose([*ours.values()], theirs * [1e-19, 1e9], 1e-8 if double else 1e-4)

    @parameterized.product(name=list(SETS), double=[False, True])
    @pytest.mark.slow
    @pytest.mark.sweep
    def test_the_errors_in_a_set_are_the_scatter_of_many_fits(self, name, double):
        self.enterContext(x64() if double else lenient())
        (truth, start, dimension), rng = SETS[name], np.random.default_rng(0)
        probes = rng.normal(size=(20, truth.size)) * np.linspace(1, 3, truth.size)

        def residuals(p, y):
            return (jnp.dot(probes, p["x"].ravel()) - y) / 0.05

        def fit(noise):
            return least_squares(
                residuals,
                {"x": jnp.asarray(start)},
                probes @ truth.ravel() + noise,
                constraints={"x": getattr(c, name)},
                absolute_sigma=True,
                allow_float32=True,
            )

        # Orthogonal noises give the variance of a linear model exactly, in few draws.
        noises = np.linalg.qr(rng.normal(size=(20, 20)))[0] * 0.05 * np.sqrt(20)
        changes = np.array([np.ravel(fit(noise).params["x"] - truth) for noise in noises])
        best = fit(0)
        self.assertEqual(compilations(lambda: fit(0.01).params), 0)
        assert_allclose(best.errors["x"].ravel(), np.sqrt(np.mean(changes**2, 0)), 0.02, 1e-4)
        assert_allclose(
            best.covariance, changes.T @ changes / 20, atol=0.03 * best.covariance.max()
        )
        self.assertEqual(best.degrees_of_freedom, 20 - dimension)

    def test_two_that_cannot_be_told_apart_in_single_precision(self):
        y = 2 * X + 1 + NOISE / 10
        start = {"a": 1.3, "b": 0.7, "c": 0.0}
        fit = least_squares(
            lambda p: line({"a": jnp.exp(p["a"]) * p["b"], "c": p["c"]}, y),
            start,
            absolute_sigma=True,
            allow_float32=True,
        )
        assert_allclose([*fit.errors.values()], [np.inf, np.inf, linear_fit(y, 1)[1][1]], 1e-4)


@pytest.mark.every_jax
class SecondFitTest(DoubleTest):
    def test_new_data_compile_nothing(self):
        def fit(seed):
            y = np.random.default_rng(seed).normal(X + 1, 0.1)
            within = {"a": c.between(0, 5), "twice": c.derived(lambda p: 2 * p["a"])}
            start = {"a": seed / 2, "c": 0.0, "twice": 0.0}
            fit = least_squares(
                lambda p, y: jnp.where(X < 2, line(p, y), 0), start, y, constraints=within
            )
            assert_allclose(fit.errors["twice"], 2 * linear_fit(y)[1][0], 1e-3)

        fit(1)
        self.assertEqual(compilations(fit, 2), 0)

    def test_a_kept_program_holds_no_data(self):
        def fit():
            y = jnp.arange(7.0)
            least_squares(lambda p: jnp.sinh(p) - y, 1.0)
            return weakref.ref(y)

        data = fit()
        gc.collect()
        self.assertIsNone(data())

    @parameterized.parameters(lambda x: x, jax.nn.relu)
    def test_what_the_function_closes_over_is_read_anew(self, rectified):
        held = {"y": 2 * X, "offset": 0.0}

        def residuals(p):
            return (rectified(p) - held["offset"]) * X - held["y"]

        for change, expected in [({}, 2), ({"y": 3 * X}, 3), ({"offset": 1.0}, 4)]:
            held |= change
            assert_allclose(least_squares(residuals, 1.0).params, expected, 1e-5)
        held["y"] += X  # in place
        assert_allclose(least_squares(residuals, 1.0).params, 5, 1e-5)


class BadInputTest(DoubleTest):
    @parameterized.parameters(
        (lambda p: {"sky": line(p, X) / (X[3] != X)}, {}, r"'sky\[3\]' is not finite.*Remove"),
        (lambda p: jnp.sum(line(p, X) ** 2), {}, r"fewer residuals \(1\).*'a' to 'c'.*not a sum"),
        (lambda p: line(p, X), {"a": c.between(2, 3)}, r"'a' holds 1.*between\(2, 3\).*widen"),
        (lambda p: line(p, X), {"*": c.shared()}, "'c' is shared with 'a'.*Start them equal"),
        (
            lambda p: line(p, X),
            {"a": c.derived(lambda p: p["c"]), "c": c.derived(lambda p: jnp.round(p["a"]))},
            "'.' is derived in a circle.*which reads.*move by itself",
        ),
        (
            lambda p: p["a"] + jnp.sqrt(p["c"] - 0.5) * X,
            {},
            r"start.*at '\[1?\d\]' by 'c' is (inf|nan)",
        ),
    )
    def test_a_start_that_cannot_serve(self, residuals, within, message):
        with self.assertRaisesRegex(ValueError, message):
            least_squares(residuals, {"a": 1.0, "c": 0.5}, constraints=within)

    def test_nothing_to_fit_and_options_that_are_ours(self):
        with self.assertRaisesRegex(ValueError, "nothing to fit.*1.0, not 1"):
            least_squares(lambda p: p[0] * X + p[1], np.array([1, 0]))
        with self.assertRaisesRegex(TypeError, "no bounds=.*between"):
            least_squares(line, {"a": 1.0, "c": 0.0}, X, bounds=(0, 1))

    def test_data_that_only_look_odd(self):
        def residuals(p, y, sigma, table):
            return line(p, y) / sigma - table.offset

        table = type("Table", (), {"__array__": lambda self: X, "offset": 0.0})()
        y, sigma = np.ma.masked_greater(2 * X + 1, 9), (X + 0.1) - X
        fit = least_squares(residuals, {"a": 1.0, "c": 0.0}, y, sigma, table)
        assert_allclose([fit.params["a"], fit.params["c"]], [2, 1], 1e-5)

    def test_numpy_inside_and_jax_around(self):
        with self.assertRaisesRegex(TypeError, "Python loop"):
            jax.vmap(lambda y: least_squares(line, {"a": 1.0, "c": 0.0}, y).params)(X[None])
        with self.assertRaises(jax.errors.TracerArrayConversionError) as caught:
            least_squares(lambda k: np.exp(k * X), 1.0)
        self.assertIn("jnp.exp for np.exp", caught.exception.__notes__[-1])

    def test_no_convergence_carries_the_last_point(self):
        def residuals(p):
            return jnp.exp(p["k"] * X) - np.exp(X)

        with self.assertRaisesRegex(ConvergenceError, "used up max_nfev") as caught:
            least_squares(residuals, {"k": 12.0}, max_nfev=3)
        last = pickle.loads(pickle.dumps(caught.exception)).params
        self.assertBetween(float(last["k"]), 2, 11.9)
        assert_allclose(least_squares(residuals, last).params["k"], 1, 1e-5)

    def test_a_wall_of_nan_is_no_minimum(self):
        with self.assertRaisesRegex(ConvergenceError, "NaN.*Give bounds"):
            least_squares(lambda p: jnp.where(p > 2, jnp.nan, (p - 5) * X), 1.0)

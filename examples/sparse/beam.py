"""Move a clamped beam's material to raise its lowest frequency, through `eigsh`."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

from jax_diffspec.sparse import SparseMatrix, eigsh

ELEMENTS = 60
THINNEST, THICKEST = 0.3, 3.0  # the uniform beam has a height of 1

# A cubic element. Each end has a deflection, and a slope times the element's length.
STIFFNESS = np.array([[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]])
MASS = np.array([[156, 22, 54, -13], [22, 4, 13, -3], [54, 13, 156, -22], [-13, -3, -22, 4]]) / 420


def assemble(element, factors):
    """The sum of all elements, without the unknowns that are clamped at both ends."""
    unknowns = 2 * np.arange(ELEMENTS)[:, None] + np.arange(4)
    rows, cols = np.broadcast_arrays(unknowns[:, :, None], unknowns[:, None, :])
    data = factors[:, None, None] * element[None]
    size = 2 * ELEMENTS + 2
    whole = SparseMatrix(data.ravel(), np.stack([rows.ravel(), cols.ravel()], 1), (size, size))
    return whole[2:-2][:, 2:-2]


def matrices(heights):
    """Stiffness grows as the cube of the height, and mass as the height."""
    return assemble(STIFFNESS * ELEMENTS**3, heights**3), assemble(MASS / ELEMENTS, heights)


@jax.jit
def vibrations(heights):
    """The three lowest angular frequencies, and the deflections of their modes."""
    K, M = matrices(heights)
    values, vectors = eigsh(K, 3, M, which="SA")
    return jnp.sqrt(values), jnp.pad(vectors[::2], ((1, 1), (0, 0)))


def plot(designs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="row")
    x = np.linspace(0, 1, ELEMENTS + 1)
    for (title, heights), (above, below) in zip(designs.items(), panels.T, strict=True):
        above.stairs(heights / 2, x, baseline=-heights / 2, fill=True, color="slategray")
        above.set(title=title, ylabel="height", ylim=(-1.6, 1.6))
        frequencies, modes = vibrations(heights)
        for frequency, mode in zip(frequencies, modes.T, strict=True):
            below.plot(x, mode / abs(mode).max(), label=f"ω = {frequency:.1f}")
        below.set(xlabel="position", ylabel="deflection", ylim=(-1.5, 1.1))
        below.legend(loc="lower center", ncols=3)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="beam.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    uniform = np.ones(ELEMENTS)
    objective = jax.jit(jax.value_and_grad(lambda heights: -vibrations(heights)[0][0]))
    best = scipy.optimize.minimize(
        lambda heights: jax.tree.map(np.array, objective(heights)),
        uniform,
        jac=True,
        method="SLSQP",
        bounds=[(THINNEST, THICKEST)] * ELEMENTS,
        constraints=scipy.optimize.LinearConstraint(uniform, ELEMENTS, ELEMENTS),
        options={"maxiter": 300, "ftol": 1e-8},
    ).x
    before = vibrations(uniform)[0][0]
    after = vibrations(best)[0][0]
    print(f"lowest frequency: {before:.2f} when uniform, {after:.2f} with the same material")
    plot({"Uniform": uniform, "Optimised": best}, options.plot)
    print(f"wrote {options.plot}")

    # The uniform beam's frequency is the square of the first root of cos(x) cosh(x) = 1.
    root = scipy.optimize.brentq(lambda x: np.cos(x) * np.cosh(x) - 1, 4, 5)
    assert np.isclose(before, root**2, rtol=1e-6)
    dense = [matrix.todense() for matrix in matrices(best)]
    assert np.isclose(after**2, scipy.linalg.eigvalsh(*dense)[0], rtol=1e-6)
    assert after > 1.5 * before and np.isclose(best.mean(), 1)
    # At an optimum, more material helps equally wherever no bound holds the height.
    is_free = (best > THINNEST + 1e-4) & (best < THICKEST - 1e-4)
    gains = -objective(best)[1][is_free]
    assert np.ptp(gains) < 0.02 * gains.mean()


if __name__ == "__main__":
    main()

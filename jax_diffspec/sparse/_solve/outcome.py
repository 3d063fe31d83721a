"""How a solve ended, and what to tell the user about it."""

import enum


class Outcome(enum.IntEnum):
    """An integer, so that a compiled program can return it. `CAUSES` explains each failure."""

    SOLVED = 0
    SINGULAR = enum.auto()
    STRUCTURALLY_SINGULAR = enum.auto()
    OUT_OF_STEPS = enum.auto()
    STAGNATED = enum.auto()
    NOT_HERMITIAN = enum.auto()
    INDEFINITE = enum.auto()
    UNEVEN = enum.auto()
    INACCURATE = enum.auto()
    BROKE_DOWN = enum.auto()


CAUSES = {
    Outcome.SINGULAR: "the matrix is singular to {dtype} precision, so rounding could spoil the "
    "result entirely. {wider}Remove its null space, or add a small diagonal. To take "
    "the result as it is, pass check=False.",
    Outcome.STRUCTURALLY_SINGULAR: "the matrix is singular whatever its values, since some of its "
    "rows have nonzeros in too few columns, as an empty row has. Add the missing entries, or a "
    "small diagonal.",
    Outcome.OUT_OF_STEPS: "{method} did not converge within maxiter. Raise maxiter or tol, or pass "
    "a preconditioner.",
    Outcome.STAGNATED: "{method} did not converge: its residual stopped falling, so more steps "
    "would not help. The matrix may be singular or ill-conditioned. {wider}Pass a better "
    "preconditioner, or use method='direct'.",
    Outcome.NOT_HERMITIAN: "cg did not converge: the matrix is not symmetric (Hermitian). Use "
    "method='gmres' or 'direct'.",
    Outcome.INDEFINITE: "cg did not converge: the matrix or its preconditioner is indefinite or "
    "singular, and cg needs both positive definite. Use method='gmres' or 'direct'.",
    Outcome.UNEVEN: "{method} left rows unsolved, since a few are far larger than the rest. "
    "Eliminate fixed unknowns instead of giving them a penalty, or use method='direct'.",
    Outcome.INACCURATE: "the result of {method} does not solve the system to within tol. Check "
    "that the function suits this matrix, raise tol, or pass check=False.",
    Outcome.BROKE_DOWN: "{method} did not converge: it met NaN or inf. Check that x0 and the "
    "preconditioner's results are finite.",
}

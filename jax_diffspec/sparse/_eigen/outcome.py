"""How a search for eigenpairs ended, and what to tell the user about it."""

import enum


class Outcome(enum.IntEnum):
    """An integer, so that a compiled program can return it. `CAUSES` explains each failure."""

    FOUND = 0
    NOT_FINITE = enum.auto()
    A_NOT_HERMITIAN = enum.auto()
    M_NOT_HERMITIAN = enum.auto()
    M_NOT_DEFINITE = enum.auto()
    M_SINGULAR = enum.auto()
    REDUNDANT = enum.auto()
    NOT_CONVERGED = enum.auto()
    NOT_COUNTED = enum.auto()
    OVERFLOW = enum.auto()
    NEEDS_DOUBLE = enum.auto()
    ILL_CONDITIONED = enum.auto()


class SearchError(Exception):
    """Ends the work on one matrix. The callback catches it, and returns its outcome."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


CAUSES = {
    Outcome.NOT_FINITE: "A, M or sigma holds NaN or inf. Remove those values.",
    Outcome.A_NOT_HERMITIAN: "A is not symmetric (Hermitian). Store both of its triangles, or "
    "pass (A + A.T.conj()) / 2.",
    Outcome.M_NOT_HERMITIAN: "M is not symmetric (Hermitian). Store both of its triangles, or "
    "pass (M + M.T.conj()) / 2.",
    Outcome.M_NOT_DEFINITE: "M is zero, or has a negative eigenvalue. Give a positive semidefinite "
    "M; if A is definite, swap the two and invert the values.",
    Outcome.M_SINGULAR: "M is singular, so the highest values are infinite, and the request "
    "reaches them. Ask for fewer of the lowest, or add a small positive diagonal to M.",
    Outcome.REDUNDANT: "the rows with no mass and a zero diagonal are constraints, and one is "
    "empty or follows from the others, so every number is an eigenvalue. Remove that row and its "
    "column from A and M.",
    Outcome.NOT_CONVERGED: "the eigenpairs did not converge. The entries of A or M may differ too "
    "much in size. Eliminate fixed unknowns instead of giving them a penalty, or ask for fewer.",
    Outcome.NOT_COUNTED: "no factorisation was accurate enough to show that no eigenvalue was "
    "missed. Try another k or sigma, or bring the entries of A and M nearer in size.",
    Outcome.OVERFLOW: "the result overflows its dtype. Scale A or M, or use a wider dtype.",
    Outcome.NEEDS_DOUBLE: "rounding the entries to their dtype could move a value by a tenth of "
    "its size. Turn on jax_enable_x64, and build A and M in float64 from the start.",
    Outcome.ILL_CONDITIONED: "rounding the entries, even in double precision, could move a value "
    "by a tenth of its size. Use a coarser mesh, or eliminate unknowns that a penalty ties.",
}

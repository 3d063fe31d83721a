"""Reading a Matrix Market file with SciPy, with one clear line for whatever is wrong with it."""

import fileinput
import gzip
import io
import pathlib
import re
import zlib

import numpy as np
import scipy.io
import scipy.sparse

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?"
_VALUES = {"pattern": [], "integer": [r"[-+]?\d+"], "complex": [_NUMBER] * 2}


class UnreadableMatrixError(Exception):
    pass


def read_matrix(path: pathlib.Path) -> scipy.sparse.csr_array:
    try:
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig", errors="replace") as file:
            text = _tidy(file.read())
        matrix = scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False))
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise UnreadableMatrixError(f"{path} is damaged: {error}. Fetch it again.") from None
    except OSError as error:
        raise UnreadableMatrixError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise UnreadableMatrixError(f"{path} has more rows than fit in memory.") from None
    except (ValueError, OverflowError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UnreadableMatrixError(
            f"{path} is not a whole Matrix Market file: {cause}. Fetch or export it again."
        ) from None
    if not matrix.data.any() or not np.isfinite(matrix.data).all():
        raise UnreadableMatrixError(f"{path} needs a nonzero entry, and every entry finite.")
    return matrix


def _tidy(text: str) -> str:
    """Evens out the spacing and the numbers, and refuses what SciPy would read only in part."""
    lines = [(n, " ".join(line.split())) for n, line in enumerate(text.split("\n"), start=1)]
    lines = [(n, line) for n, line in lines if line]
    banner = lines[0][1].lower().split() if lines else []
    if len(banner) != 5 or banner[0] != "%%matrixmarket":
        raise ValueError(
            "it does not start with a '%%MatrixMarket matrix ...' line. It must be UTF-8 text, "
            "plain or in a .gz or .bz2 file, and not in an archive"
        )
    body = [(n, line) for n, line in lines[1:] if not line.startswith("%")]
    fields = [r"\d+"] * (2 * (banner[2] == "coordinate")) + _VALUES.get(banner[3], [_NUMBER])
    entry = re.compile(" ".join(fields))
    for number, line in body[1:]:
        if not entry.fullmatch(line):
            raise ValueError(f"line {number} is {line[:40]!r}, which is no {banner[3]} entry")
    _check_sizes(banner[2], banner[4], body)
    if banner[2] == "coordinate" and banner[4] != "general":
        _check_triangle(banner[4], body)
    numbers = re.sub(r"(?<!\S)\+", "", "\n".join(line for _, line in body))
    return f"%%MatrixMarket {' '.join(banner[1:])}\n{numbers.lower().replace('d', 'e')}\n"


def _check_sizes(layout: str, symmetry: str, body: list[tuple[int, str]]) -> None:
    """SciPy trusts the line of sizes, and makes room for what that claims."""
    sizes = body[0][1].split() if body else []
    if len(sizes) != 2 + (layout == "coordinate") or not all(map(str.isdecimal, sizes)):
        raise ValueError("it has no line with the numbers of rows, columns and entries")
    rows, columns, *count = map(int, sizes)
    if not rows or not columns:
        raise ValueError(f"it has {rows} rows and {columns} columns, so it holds nothing")
    if symmetry not in ("general", "symmetric", "skew-symmetric", "hermitian"):
        raise ValueError(f"its first line ends in {symmetry!r}, which is no kind of symmetry")
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but {rows} by {columns} is not square")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    wanted = count[0] if count else rows * columns if symmetry == "general" else triangle
    if len(body) - 1 != wanted:
        raise ValueError(f"it needs {wanted} values, but it has {len(body) - 1}")


def _check_triangle(symmetry: str, body: list[tuple[int, str]]) -> None:
    """SciPy mirrors whatever a symmetric file lists."""
    skew = symmetry == "skew-symmetric"
    seen = set()
    for number, line in body[1:]:
        row, column, *values = line.lower().replace("d", "e").split()
        place = int(row), int(column)
        if place[0] != place[1] and place[::-1] in seen:
            raise ValueError(f"it is {symmetry}, but lists both triangles, as at line {number}")
        if skew and place[0] == place[1] and any(map(float, values or [1])):
            raise ValueError(f"it is {symmetry}, but has a diagonal entry at line {number}")
        seen.add(place)

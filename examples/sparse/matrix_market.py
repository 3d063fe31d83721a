"""Reading a Matrix Market file with SciPy, with one clear line for whatever is wrong with it."""

import bz2
import gzip
import io
import pathlib
import re
import tarfile
import zipfile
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
        with {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)(
            path, "rb"
        ) as file:
            raw = file.read()
        # Zero bytes, as a failed download leaves them, would pass for an empty archive.
        if any(raw) and (
            tarfile.is_tarfile(io.BytesIO(raw)) or zipfile.is_zipfile(io.BytesIO(raw))
        ):
            raise UnreadableMatrixError(
                f"{path} is an archive. Unpack it, and pass the .mtx file inside."
            )
        text = _tidy(raw)
        matrix = scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False))
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise UnreadableMatrixError(f"{path} is damaged: {error}. Fetch it again.") from None
    except OSError as error:
        raise UnreadableMatrixError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, OverflowError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UnreadableMatrixError(
            f"{path} is not a whole Matrix Market file: {cause}. Fetch or export it again."
        ) from None
    if not matrix.data.any() or not np.isfinite(matrix.data).all():
        raise UnreadableMatrixError(f"{path} needs a nonzero entry, and every entry finite.")
    return matrix


def _tidy(raw: bytes) -> str:
    """Undoes what editors do to text, and refuses entries of which SciPy would read only part."""
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", raw.decode(encoding, errors="replace")).rstrip("\x1a")
    lines = [(n, " ".join(line.split())) for n, line in enumerate(text.split("\n"), start=1)]
    lines = [(n, line) for n, line in lines if line]
    banner = lines[0][1].lower().split() if lines else []
    if len(banner) != 5 or banner[0] != "%%matrixmarket":
        raise ValueError("it does not start with a '%%MatrixMarket matrix ...' line")
    body = [(n, line) for n, line in lines[1:] if not line.startswith("%")]
    fields = [r"\d+"] * (2 * (banner[2] == "coordinate")) + _VALUES.get(banner[3], [_NUMBER])
    entry = re.compile(" ".join(fields))
    for number, line in body[1:]:
        if not entry.fullmatch(line):
            raise ValueError(f"line {number} is {line[:40]!r}, which is no {banner[3]} entry")
    if body and banner[4] in ("symmetric", "skew-symmetric", "hermitian"):
        _check_triangle(banner[2], banner[4], body)
    numbers = re.sub(r"(?<!\S)\+", "", "\n".join(line for _, line in body))
    return f"%%MatrixMarket {' '.join(banner[1:])}\n{numbers.lower().replace('d', 'e')}\n"


def _check_triangle(layout: str, symmetry: str, body: list[tuple[int, str]]) -> None:
    """SciPy mirrors whatever a symmetric file lists, and fills what it lacks with zeros."""
    skew = symmetry == "skew-symmetric"
    if layout == "array":
        size = int(body[0][1].split()[0])
        wanted = size * (size - 1 if skew else size + 1) // 2
        if len(body) - 1 != wanted:
            raise ValueError(f"its triangle needs {wanted} values, but it has {len(body) - 1}")
        return
    seen = set()
    for number, line in body[1:]:
        row, column, *values = line.lower().replace("d", "e").split()
        place = int(row), int(column)
        if place[0] != place[1] and place[::-1] in seen:
            raise ValueError(f"it is {symmetry}, but lists both triangles, as at line {number}")
        if skew and place[0] == place[1] and any(map(float, values or [1])):
            raise ValueError(f"it is {symmetry}, but has a diagonal entry at line {number}")
        seen.add(place)

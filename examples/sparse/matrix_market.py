"""Reading a Matrix Market file with SciPy, with one clear line for whatever is wrong with it."""

import bz2
import gzip
import io
import pathlib
import re

import numpy as np
import scipy.io
import scipy.sparse

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_VALUES = {"pattern": [], "integer": [r"[-+]?\d+"], "complex": [_NUMBER] * 2}


class UnreadableMatrixError(Exception):
    pass


def read_matrix(path: pathlib.Path) -> scipy.sparse.csr_array:
    try:
        raw = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix, open)
        with raw(path, "rb") as file:
            text = _tidy(file.read())
        matrix = scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False))
    except OSError as error:
        raise UnreadableMatrixError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, OverflowError, EOFError) as error:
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
    header = " ".join(["%%MatrixMarket", *banner[1:]])
    return "\n".join([header, *(re.sub(r"(?<!\S)\+", "", line) for _, line in body), ""])

"""Each example checks its own result, so an exit status of zero is its oracle's verdict."""

import concurrent.futures
import gzip
import json
import pathlib
import re
import shutil
import socket
import sys
import tempfile

import numpy as np
import pytest
from absl.testing import parameterized
from support import ROOT, matrix_file, neighbour, python

sys.path.insert(0, str(ROOT / "examples" / "sparse"))
from matrix_market import UnreadableMatrixError, read_matrix

BANNER = "%%MatrixMarket matrix "
SMALL = "%%MatrixMarket matrix coordinate real general\n% note\n2 3 2\n1 1 2.5\n2 3 -1e2\n"


class ExamplesTest(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_example(self, name, *args, **settings):
        result = python(f"examples/{name}.py", *args, **settings)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def file(self, content, name="matrix.mtx"):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    @parameterized.parameters(
        "mixture",
        "lora",
        "unfreezing",
        "ratings",
        "nnx_model",
        "sparse/rigl",
        "mixed_trace",
        "rotations",
        "quantized",
        "sparse/train_network",
        "sparse/attention",
    )
    @pytest.mark.slow
    def test_runs(self, name):
        if name == "nnx_model" and not hasattr(neighbour("flax.nnx").Variable, "get_value"):
            self.skipTest("the example needs Flax 0.12.1")
        if name == "mixture":
            neighbour("blackjax")
        # It runs for far longer than it compiles.
        settings = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"} if name == "ratings" else {}
        self.assertNotEmpty(self.run_example(name, **settings))

    @parameterized.parameters(
        ["bloch"],
        ["lifetimes"],
        ["sparse/fit"],
        ["sparse/inverse_poisson", "--side", 24],
        ["sparse/topology"],
        ["sparse/beam"],
        ["sparse/pose_graph"],
        ["sparse/random_field", "--side", 60],
    )
    @pytest.mark.slow
    def test_plots(self, name, *args):
        settings = {}
        if name == "sparse/random_field":
            neighbour("sparsax")
        if name == "sparse/pose_graph":
            neighbour("asdex")
            neighbour("jaxlie")
            settings = {"JAX_NUMPY_RANK_PROMOTION": "allow"}  # jaxlie's batches rely on it
        self.run_example(name, *args, "--plot", self.folder / "plot.png", **settings)
        self.assertEqual((self.folder / "plot.png").read_bytes()[:4], b"\x89PNG")

    @parameterized.parameters("young1c", "lp_e226", "ash219")
    @pytest.mark.slow
    def test_fit_on_real_matrices(self, name):
        output = self.run_example("sparse/fit", matrix_file(name))
        self.assertLess(float(re.search(r"entries: (\S+)", output)[1]), 1e-3)
        self.assertIn("indices unchanged: True", output)

    def test_fit_gives_one_line_for_a_missing_file(self):
        result = python("examples/sparse/fit.py", self.folder / "missing.mtx")
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r"\Aerror: cannot read .*missing.mtx: No such file.*\n\Z")

    def test_files_as_editors_save_them(self):
        contents = [SMALL.encode("utf-8-sig"), SMALL.rstrip()]
        contents += [
            SMALL.replace(*pair)
            for pair in [("\n", "\r\n\r\n"), (" ", "\t"), ("2.", "+2."), ("e2", "D+02")]
        ]
        for content in contents:
            matrix = read_matrix(self.file(content))
            self.assertEqual(matrix.toarray().tolist(), [[2.5, 0, 0], [0, 0, -100]])
        self.assertEqual(read_matrix(self.file(gzip.compress(SMALL.encode()), "m.mtx.gz")).nnz, 2)

    def test_either_triangle_of_a_symmetric_file(self):
        for entry in ("2 1 3", "1 2 3"):
            path = self.file(f"{BANNER}coordinate real symmetric\n2 2 2\n1 1 5\n{entry}\n")
            self.assertEqual(read_matrix(path).toarray().tolist(), [[5, 3], [3, 0]])

    def test_damaged_files_and_archives(self):
        packed = gzip.compress(SMALL.encode())
        for content in (packed[:10] + b"\xff" + packed[11:], packed[:-12], SMALL):
            with self.assertRaisesRegex(UnreadableMatrixError, "m.mtx.gz is damaged"):
                read_matrix(self.file(content, "m.mtx.gz"))
        name = self.file(SMALL).name
        for kind in ("zip", "tar", "gztar", "xztar"):
            archive = shutil.make_archive(self.folder / "all", kind, self.folder, name)
            with self.assertRaisesRegex(UnreadableMatrixError, "not in an archive"):
                read_matrix(pathlib.Path(archive))

    @parameterized.parameters(
        ("", "does not start"),
        ("a,b\n1,2\n", "does not start"),
        (SMALL[:-9], "needs 2 values|line 5"),
        (SMALL[:-2], "line 5"),
        (SMALL.encode("utf-16"), "must be UTF-8"),
        (SMALL.replace("2 3 2", "2 3 99999999999"), "needs 99999999999 values, but it has 2"),
        (SMALL.replace("general", "symmetric"), "2 by 3 is not square"),
        (BANNER + "array real general\n0 3\n", "0 rows"),
        (BANNER + "array real general\n", "no line with the numbers"),
        (SMALL.replace("2.5", "2,5"), "line 4 is '1 1 2,5'"),
        (SMALL.replace("2 3 -", "9 3 -"), "out of bounds"),
        (BANNER + "array real symmetric\n2 2\n5\n6\n", "needs 3 values, but it has 2"),
        (BANNER + "array real skew-symmetric\n3 3\n5\n", "needs 3 values, but it has 1"),
        (BANNER + "coordinate pattern symmetric\n3 3 2\n3 1\n1 3\n", "both triangles.*line 4"),
        (BANNER + "coordinate real skew-symmetric\n3 3 1\n2 2 5\n", "diagonal entry at line 3"),
    )
    def test_bad_files(self, content, pattern):
        with self.assertRaisesRegex(UnreadableMatrixError, f"matrix.mtx is not a whole.*{pattern}"):
            read_matrix(self.file(content))

    @pytest.mark.slow
    def test_two_processes_match_one(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            group = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2

        def train(args):
            return json.loads(self.run_example("sparse/distributed", *args).splitlines()[-1])

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            alone, *pair = pool.map(train, [(), (*group, "--process", 0), (*group, "--process", 1)])
        for result in pair:
            self.assertEqual(result["processes"], 2)
            np.testing.assert_allclose(result["data"], alone["data"], atol=1e-5)

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from support import DENSE, Pair

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


class ExplainTest(parameterized.TestCase):
    def test_rows_and_totals(self):
        pair = jds.freeze(Pair(jnp.ones(4), 1.0), "a")
        tree = {"A": SparseMatrix.fromdense(DENSE), "f": len, "k": jax.random.key(0), "p": pair}
        table = jds.explain(tree, wrt="A")
        self.assertEqual(
            [(row.path, row.shape, row.role, row.why) for row in table],
            [
                ("A.data", (3,), "tangent", "declared by SparseMatrix"),
                ("A.indices", (3, 2), "structure", "declared by SparseMatrix"),
                ("A.shape", None, "static", "declared by SparseMatrix"),
                ("f", None, "constant", "not an array"),
                ("k", (), "constant", "PRNG key"),
                ("p.a", (4,), "constant", "frozen"),
                ("p.b", (), "constant", "left out by wrt"),
                ("p.name", None, "static", "declared by Pair"),
            ],
        )
        self.assertEqual(table[1].dtype, jnp.int32)
        self.assertEqual((table.trainable_size, table.fixed_size), (3, 12))
        self.assertEndsWith(str(table), "trainable: 3   fixed: 12")

    def test_long_paths_wrap_whole_within_80_columns(self):
        tree = Pair(jax.ShapeDtypeStruct((1024, 1024, 3, 3), jnp.bfloat16), None)
        for name in ("attention", "x" * 90, "transformer_block", "encoder"):
            tree = {name: tree}
        table = jds.explain(tree)
        lines = str(table).splitlines()
        self.assertLessEqual(max(map(len, lines)), 80)
        width = len(lines[1].split()[0])
        self.assertStartsWith("".join(line[:width].strip() for line in lines[2:]), table[0].path)

import ast
import graphlib
import importlib.metadata
import importlib.util
import re

import pytest
from absl.testing import parameterized
from support import ROOT, python

import jax_diffspec as jds
import jax_diffspec.fit
import jax_diffspec.sparse

CLIENTS = {"sparse", "fit"}
KERNEL = ["_declare", "_jax_tools", "_tree", "_ad"]
FEATURES = ["_constraints", "_free", "_rows", "_optax"]
PUBLIC = ["registry", "ad", "tree", "constraints"]
LAYERS = [*KERNEL, *FEATURES, *PUBLIC, "_pickled", "_stored", "__init__"]
FRAMEWORK = re.compile("nnx|flax|linen|equinox", re.IGNORECASE)
PACKAGE = {
    path.relative_to(ROOT / "jax_diffspec").parts[0].removesuffix(".py")
    for path in (ROOT / "jax_diffspec").rglob("*.py")
}


def modules():
    """The path of each module inside the package, and the full names that it imports."""
    for path in (ROOT / "jax_diffspec").rglob("*.py"):
        parts, imported = path.relative_to(ROOT).with_suffix("").parts, set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(name, ".".join(parts[:-1]))
                imported |= {f"{source}.{alias.name}" for alias in node.names}
        yield parts[1:], imported


class LayoutTest(parameterized.TestCase):
    def test_each_layer_imports_only_those_before_it(self):
        self.assertCountEqual(PACKAGE, [*LAYERS, *CLIENTS])
        for path, imported in modules():
            ours = {name.split(".")[1] for name in imported if name.startswith("jax_diffspec.")}
            if path[0] in CLIENTS:
                allowed = {path[0], *jds.__all__}
            else:
                allowed = LAYERS[: LAYERS.index(path[0]) + 1]
            self.assertContainsSubset(ours, allowed, path)

    def test_importing_the_package_installs_no_module_of_an_old_release(self):
        code = (
            "import sys, jax_diffspec; "
            "ours = [vars(m) for x, m in sys.modules.items() if x.startswith('jax_diffspec')]; "
            "print([m['__name__'] for m in ours if '__file__' not in m])"
        )
        self.assertEqual(python("-c", code).stdout, "[]\n")

    def test_there_is_no_import_circle(self):
        imports = {".".join(path).removesuffix(".__init__"): names for path, names in modules()}
        graph = graphlib.TopologicalSorter()
        for module, names in imports.items():
            for name in (x.removeprefix("jax_diffspec.") for x in names if "jax_diffspec." in x):
                graph.add(module, name if name in imports else name.rpartition(".")[0])
        self.assertContainsSubset(["_tree.parts", "sparse._matrix"], graph.static_order())

    def test_the_kernel_knows_frameworks_through_one_interface(self):
        for layer in KERNEL:
            for path in (ROOT / "jax_diffspec" / layer).rglob("*.py"):
                if path.parent.name == "libraries" or path.name == "frameworks.py":
                    continue
                text = path.read_text()
                # Elsewhere a comment or a message may name one, but the code may not.
                if layer != "_ad" and path.name != "planner.py":
                    nodes = [x for x in ast.walk(ast.parse(text)) if type(x) is not ast.Constant]
                    text = " ".join(y for x in nodes for y in vars(x).values() if type(y) is str)
                self.assertEqual(FRAMEWORK.findall(text), [], path)

    def test_no_inner_package_joins_its_files_on_import(self):
        for path in (ROOT / "jax_diffspec").rglob("_*/__init__.py"):
            self.assertLen(ast.parse(path.read_text()).body, 1, path)  # its docstring

    def test_jaxs_internals_stand_in_few_files(self):
        inner = ("jax._src", "jax.extend", "jax.interpreters")
        found = {
            (path[-1], name.split(".")[1])
            for path, imported in modules()
            for name in imported
            if name.startswith(inner)
        }
        primitives = ("kernel", "pass_through", "residuals", "zero_wins")
        extending = {(name, "extend") for name in (*primitives, "program", "seal", "_mixing")}
        interpreting = {(name, "interpreters") for name in (*primitives, "kept_rules", "watching")}
        self.assertEqual(found, extending | interpreting)

    def test_the_version_is_the_installed_one(self):
        self.assertEqual(jds.__version__, importlib.metadata.version("jax_diffspec"))

    def test_dir_shows_public_names_only(self):
        for module in (jds, jds.tree, jds.constraints, jax_diffspec.fit, jax_diffspec.sparse):
            self.assertCountEqual(dir(module), module.__all__)

    @pytest.mark.slow
    def test_importing_the_clients_starts_no_thread(self):
        code = "import threading, jax_diffspec.sparse, jax_diffspec.fit; "
        self.assertEqual(python("-c", code + "print(threading.active_count())").stdout, "1\n")

    def test_no_test_imports_another(self):
        for path in (ROOT / "tests").rglob("*.py"):
            self.assertNotRegex(path.read_text(), r"(?m)^(from|import) test_", path)

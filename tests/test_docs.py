"""Every code block of the manual. Python blocks of a page run in order, in one namespace."""

import contextlib
import doctest
import importlib
import inspect
import io
import pkgutil
import re
import sys
import types

import jax
from absl.testing import parameterized
from support import ROOT, neighbour

import jax_diffspec as jds
import jax_diffspec.fit
import jax_diffspec.sparse

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
]
MODULES = jds, jds.tree, jds.constraints, jax_diffspec.fit, jax_diffspec.sparse
PUBLIC = [
    f"{m.__name__}.{name}" for m in MODULES for name in m.__all__ if getattr(m, name) not in MODULES
]
# A block that imports one of these is skipped, and reported, where that cannot be imported.
OPTIONAL = {"asdex", "blackjax", "sparsax"}


def can_import(name):
    try:
        return bool(importlib.import_module(name))
    except ImportError:
        return False


class DocsTest(parameterized.TestCase):
    @parameterized.parameters(*PAGES)
    def test_code_blocks(self, page):
        self.addCleanup(jax.config.update, "jax_enable_x64", False)
        if page == "docs/frameworks.md":
            neighbour("flax.nnx")
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        module, printed = types.ModuleType("page"), io.StringIO()
        skipped = []
        sys.modules["page"] = module  # dataclasses look their module up
        for language, code in blocks:
            imported = set(re.findall(r"^(?:import|from) (\w+)", code, re.M))
            if missing := sorted(name for name in imported & OPTIONAL if not can_import(name)):
                skipped.append(f"the block that imports {missing[0]}")
                continue
            if language == "python":
                printed = io.StringIO()
                with contextlib.redirect_stdout(printed):
                    exec(compile(code, page, "exec"), vars(module))
            elif language == "text":
                self.assertEqual(printed.getvalue(), code)
            else:  # `.ci/run` calls these targets; `make test` cannot call itself
                self.assertEqual(language, "sh")
                for line in code.splitlines():
                    self.assertIn(line.split("#")[0].strip(), (ROOT / ".ci/run").read_text())
        if skipped:
            self.skipTest(f"{page} passed, but for {' and '.join(skipped)}")

    @parameterized.parameters(*PUBLIC)
    def test_a_public_name_is_in_the_reference_with_an_example(self, name):
        self.addCleanup(jax.config.update, "jax_enable_x64", False)
        reference = (ROOT / "docs/api.md").read_text()
        self.assertIn(f"::: {name}\n", reference)
        thing = pkgutil.resolve_name(name)
        text = thing.__doc__
        if thing is jds.NoTangent:
            text = (ROOT / "jax_diffspec/_declare/no_tangent.py").read_text()
        if isinstance(thing, jds.constraints.Constraint):  # its docstring follows the assignment
            pattern = rf'^{name.rpartition(".")[2]}: .*?"""(.*?)"""'
            text = re.search(pattern, inspect.getsource(jds.constraints), re.M | re.S)[1]
        if inspect.isfunction(thing):
            for parameter in inspect.signature(thing).parameters:
                self.assertRegex(text, rf"\n +{parameter}: ")
            self.assertRegex(text, "Returns:|Raises:")
        namespace = {"__name__": __name__}
        exec(re.search(r"```python\n(.*?)```", reference, re.S)[1], namespace)
        example = doctest.DocTestParser().get_doctest(
            text.replace('"""', ""), namespace, name, None, 0
        )
        failed, attempted = doctest.DocTestRunner().run(example)
        self.assertEqual((failed, attempted > 0), (0, True))

"""Every code block of the manual. Python blocks of a page run in order, in one namespace."""

import contextlib
import importlib.util
import io
import re
import sys
import types

import jax
from absl.testing import parameterized
from support import ROOT

import jax_diffspec as jds
import jax_diffspec.sparse

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
OPTIONAL = {"sparsax"}  # a block that imports one is passed over where it is not installed


class DocsTest(parameterized.TestCase):
    @parameterized.parameters(*PAGES)
    def test_code_blocks(self, page):
        self.addCleanup(jax.config.update, "jax_enable_x64", False)
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        module, printed = types.ModuleType("page"), io.StringIO()
        sys.modules["page"] = module  # dataclasses look their module up
        for language, code in blocks:
            imported = set(re.findall(r"^(?:import|from) (\w+)", code, re.M))
            if not all(map(importlib.util.find_spec, imported & OPTIONAL)):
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

    def test_the_reference_has_every_public_name(self):
        reference = (ROOT / "docs/api.md").read_text()
        for name in (*jds.__all__, *jds.tree.__all__, *jax_diffspec.sparse.__all__):
            self.assertRegex(reference, rf"`(\w+\.)?{name}\b")

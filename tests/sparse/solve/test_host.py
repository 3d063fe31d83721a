import os

import pytest
from absl.testing import parameterized
from support import python


@pytest.mark.slow
class ProcessTest(parameterized.TestCase):
    @parameterized.parameters(
        "random_matrices", "all_at_once", "one_core", "memory", "exit_while_solving", "interrupted"
    )
    def test_ends_cleanly_and_in_time(self, program):
        if program == "one_core" and not hasattr(os, "sched_setaffinity"):
            self.skipTest("this system cannot pin a process to a core")
        result = python("tests/sparse/solve/stress.py", program)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotRegex(result.stderr, "Exception|Traceback")

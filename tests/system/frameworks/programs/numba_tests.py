"""Runs the driver tests that numba-cuda ships, and writes each one's outcome as JSON: numba_tests.py PATH."""

import json
import sys
import unittest
from pathlib import Path


def cases(suite):
    for member in suite:
        yield from cases(member) if isinstance(member, unittest.TestSuite) else [member]


if __name__ == "__main__":  # some of the tests spawn processes, which import this file
    tests = sorted(
        cases(unittest.defaultTestLoader.loadTestsFromName("numba.cuda.tests.cudadrv")),
        key=lambda test: test.id(),
    )
    outcomes = {test.id(): "passed" for test in tests}
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    for outcome in ("skipped", "expectedFailures", "failures", "errors"):
        for test, _ in getattr(result, outcome):
            outcomes[getattr(test, "test_case", test).id()] = outcome  # a subtest counts for its test
    assert result.testsRun == len(tests), "a class could not be set up, so its tests did not run"
    Path(sys.argv[1]).write_text(json.dumps(outcomes))

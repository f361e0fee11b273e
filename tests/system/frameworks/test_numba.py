"""numba-cuda's own tests of the driver must not be able to tell that they are capped."""

import json

import pytest

from support import GiB, wait_for_value
from system.frameworks.installed import KEEP_BYTECODE, python, pytorchs_libraries, searching
from system.frameworks.scripts import PROGRAMS

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

# Of 267. Most of the others are skipped, or check what a kernel computed or what its code needs.
LEAST_PASSED = 200


@pytest.mark.machine(gpus=[2 * GiB] * 2, switches={"kernels": "skip", "host_functions": "prompt"})
@pytest.mark.timeout(900)
def test_each_test_ends_the_same_with_and_without_the_shim(box):
    def outcomes(**job):
        path = box.folder / f"{job.get('name')}.json"
        variables = searching(box, pytorchs_libraries()) | KEEP_BYTECODE | job
        box.run(python("numba"), PROGRAMS / "numba_tests.py", path, **variables)
        return json.loads(path.read_text())

    bare = outcomes()
    assert list(bare.values()).count("passed") >= LEAST_PASSED

    box.serve()
    for allocator in ("direct", "pool"):
        with box.machine.count("cuMemPoolImportPointer", tag="numba") as imports:
            assert outcomes(limit="1536MiB", allocator=allocator, name=allocator, sim_tag="numba") == bare
            assert bool(imports.calls) == (allocator == "pool")

    def ended():
        return [job["name"] for job in json.loads(box.gpuquota("history", "--json").stdout)["jobs"]]

    wait_for_value(ended, ["direct", "pool"])  # so both were capped

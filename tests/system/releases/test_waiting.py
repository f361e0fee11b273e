"""With the first release's shim or broker, a borrower gives back and is then refused, as it was."""

import sys

import pytest

from support import OUT_OF_MEMORY, GiB
from support.puppet import PROGRAM, Puppet

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(600)]

UNLOADS = """
    import gpuquota
    context = get("cuCtxGetCurrent")
    gpuquota.on_pressure(lambda: must("cuCtxSetCurrent", context) or free(cache))
"""


@pytest.mark.parametrize("old", ["shim", "broker"])
def test_borrower_gives_back_and_does_not_wait(box, release, request, old):
    python = release / "python" if old == "shim" else sys.executable
    box.serve() if old == "shim" else request.getfixturevalue("first_broker")
    job = Puppet(box, lambda address: box.start(python, PROGRAM, address, limit="14GiB", request="2GiB"))
    job.open_context()
    job.execute(UNLOADS, cache=job.alloc(10 * GiB))
    box.puppet(limit="12GiB").alloc(11 * GiB)
    assert job.try_alloc(10 * GiB)[0] == OUT_OF_MEMORY and job.alloc(GiB)
    assert job.stderr.count("gpuquota: ") == 1 and "cannot borrow more" in job.stderr

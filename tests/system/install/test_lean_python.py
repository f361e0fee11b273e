"""A Python built against an old glibc, as conda-forge's is. test_versions.py has real ones."""

import os
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, GiB, wait_for_value

pytestmark = pytest.mark.simulated

FORGET = """
import fcntl, os, signal
for module in (fcntl, os, signal):
    for name in dir(module):
        if any(part in name.lower() for part in ("memfd", "mfd_", "seal", "pidfd")):
            delattr(module, name)
"""


def test_broker_with_no_memfd_or_pidfd_in_its_python_still_has_both(box):
    (box.folder / "sitecustomize.py").write_text(FORGET)
    broker = box.serve(PYTHONPATH=box.folder)
    job = box.puppet(limit="2GiB", allocator="direct", name="job")
    job.alloc(GiB)
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY

    links = {os.path.realpath(link): link for link in Path(f"/proc/{broker.pid}/fd").iterdir()}
    (page,) = (link for target, link in links.items() if "gpuquota-credit" in target)
    with pytest.raises(PermissionError):  # sealed
        os.truncate(page, 0)
    assert any("pidfd" in target for target in links)

    box.gpuquota("stop", "job", PYTHONPATH=box.folder)
    wait_for_value(box.used_bytes, 0)

"""ONNX Runtime's arena does not look at the card's size: it doubles, and asks for less when refused."""

import pytest

from support import MiB, wait_for_value
from system.frameworks.installed import pytorchs_libraries, searching, start_script
from system.frameworks.scripts import finish

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

BLOCK = 64 * MiB


def test_arena_grows_to_the_limit_and_every_value_reads_back_equal(box, allocator):
    limit = box.context_bytes + 7 * BLOCK + BLOCK // 2
    libraries = searching(box, pytorchs_libraries())
    process, report = start_script(box, "onnxruntime", BLOCK, limit=limit, allocator=allocator, **libraries)

    assert (report["devices"], report["equal"]) == (["cuda"], [True] * 7)
    assert "Failed to allocate memory" in report["refusal"]
    # It runs out twice: when it doubles, where less will do, and at the end. Each time it tries many sizes.
    assert process.stderr_text.count('job "onnxruntime_job" was refused') == 2 < box.job()["denials"]
    holder_bytes = box.context_bytes if allocator == "pool" else 0
    assert limit - BLOCK < box.used_bytes() - holder_bytes <= limit
    assert bool(box.machine.imported_bytes().get(process.pid)) == (allocator == "pool")
    finish(process)
    wait_for_value(box.used_bytes, 0)

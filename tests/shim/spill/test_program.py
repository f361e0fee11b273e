"""examples/spill.c, which knows nothing of gpuquota and never tries twice."""

import pytest

from support import ROOT, GiB, MiB, wait_for_value

SOURCE = ROOT / "examples" / "spill.c"


def run(box, program, spill, mib):
    for index in (0, 1):
        box.machine.reset_peak(index)
    flags = ("--limit", "max", "--allocator", "direct", "--device", "0", "--spill", spill)
    done = box.gpuquota("run", *flags, "--", program, mib, check=False)
    wait_for_value(lambda: [box.used_bytes(0), box.used_bytes(1), box.status()["jobs"]], [0, 0, []])
    assert box.status()["host_spilled_bytes"] == 0
    return done


def check_both_tiers(box, mib):
    box.configure('[spill]\nhost = "16GiB"')
    program = box.compile(SOURCE, "-O2")
    assert "allocating: out of memory" in box.run(program, mib, check=False).stderr
    beyond_bytes = mib * MiB + box.context_bytes - box.card_bytes
    for spill, place, peer_bytes in (
        ("peer:8GiB,host:16GiB", "CUDA device 1", beyond_bytes),
        ("host:16GiB", "host memory", 0),
    ):
        done = run(box, program, spill, mib)
        assert done.stdout == f"{mib} MiB written and read back, 0 words wrong\n", done.stderr
        assert done.stderr.count("gpuquota:") == done.stderr.count(f"blocks spill to {place}") == 1
        assert [box.machine.peak_bytes(0), box.machine.peak_bytes(1)] == [box.card_bytes, peer_bytes]
    return program


@pytest.mark.machine(gpus=[320 * MiB] * 2)
def test_program_spills_by_each_tier_and_no_further_than_its_cap(box):
    program = check_both_tiers(box, 256)
    done = run(box, program, "peer:64MiB,host:64MiB", 256)
    assert done.returncode == 1 and "allocating: out of memory" in done.stderr
    assert "64 MiB of its 64 MiB peer cap; it has spilled 64 MiB of its 64 MiB host cap" in done.stderr


# One test for both tiers, so that they never run side by side: the simulated bytes are the host's.
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.machine(gpus=[8 * GiB] * 2)
def test_10_gib_of_patterns_read_back_from_two_8_gib_cards(box):
    check_both_tiers(box, 10240)

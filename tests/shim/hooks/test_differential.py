"""The same seeded calls, from several threads and processes, with and without the shim.

For a longer search: GPUQUOTA_TEST_SEEDS=200 pytest tests/shim/hooks/test_differential.py
"""

import os
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, wait_for_value
from support.box import GPUQUOTA
from support.hooks import CONTEXT

SEEDS = range(int(os.environ.get("GPUQUOTA_TEST_SEEDS", "1")))
PROCESSES, THREADS, ROUNDS, STEPS = 2, 3, 12, 25
KINDS = {
    *("block", "pitched", "managed", "ordered", "own_pool", "shareable"),
    *("virtual", "array", "mipmap", "node", "captured"),
}

pytestmark = [pytest.mark.machine(gpus=[80 * GiB]), pytest.mark.parametrize("seed", SEEDS)]


def on_the_card(box, pids):
    """The card's own count for the job: all, slabs included, but the holder's context."""
    while True:
        others = box.machine.process_bytes(0).keys() - pids
        used_bytes = box.used_bytes()
        if others == box.machine.process_bytes(0).keys() - pids:
            return used_bytes - CONTEXT * len(others)


def play(box, program, seed, *options, flags=None, at_rest=lambda pids: None):
    """Runs the program, under `gpuquota run` if there are flags for it. Returns each thread's log."""
    logs = box.folder / ("capped" if flags else "plain")
    logs.mkdir()
    prefix = [GPUQUOTA, "run", *flags, "--"] if flags else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = box.start(
        *prefix, program, seed, PROCESSES, THREADS, ROUNDS, STEPS, logs, *options, options=pipes
    )
    with process.stdin, process.stdout:
        for rest in range(ROUNDS + 1):
            assert process.stdout.readline() == "quiet\n", process.stderr_text
            pids = {process.pid} | {
                child.pid for child in psutil.Process(process.pid).children(recursive=True)
            }
            pids = {pid for pid in pids & box.machine.process_bytes(0).keys() if runs(pid, program)}
            assert len(pids) == PROCESSES
            at_rest(pids)
            if rest == ROUNDS:
                wait_for_value(lambda pids=pids: on_the_card(box, pids), PROCESSES * CONTEXT)
                if flags:
                    wait_for_value(box.job_bytes, PROCESSES * CONTEXT)
            process.stdin.write("\n")
        assert process.wait() == 0, process.stderr_text
    wait_for_value(lambda: on_the_card(box, set()), 0)
    return [[line.split() for line in log.read_text().splitlines()] for log in sorted(logs.iterdir())]


def runs(pid, program):
    return psutil.Process(pid).exe() == str(program)


def outcomes(logs, verb):
    return Counter((words[1], int(words[2])) for log in logs for words in log if words[0] == verb)


def assert_nothing_lost(logs):
    reads = [words[1:] for log in logs for words in log if words[0] == "read"]
    assert len(reads) > ROUNDS * STEPS // 2
    assert [words for words in reads if len(set(words)) > 1] == []
    assert {result for _, result in outcomes(logs, "free")} == {SUCCESS}


@pytest.fixture
def program(box):
    return box.compile(Path(__file__).parent / "programs" / "random_calls.c")


def test_under_the_limit_every_result_and_byte_is_the_same(box, program, allocator, seed):
    plain = play(box, program, seed, "code")
    capped = play(box, program, seed, "code", flags=["--limit", "40GiB", "--allocator", allocator])
    assert capped == plain
    assert set(outcomes(capped, "take")) == {(kind, SUCCESS) for kind in KINDS | {"code"}}
    assert_nothing_lost(capped)


def test_at_the_limit_the_card_never_holds_more_and_nothing_is_lost(box, program, allocator, seed):
    limit = 3 * GiB // 2
    counts = []
    flags = ["--limit", f"{limit}B", "--allocator", allocator]
    logs = play(box, program, seed, flags=flags, at_rest=lambda pids: counts.append(on_the_card(box, pids)))
    assert limit * 0.8 < max(counts) <= limit
    taken = outcomes(logs, "take")
    assert {result for _, result in taken} == {SUCCESS, OUT_OF_MEMORY}
    assert {kind for kind, result in taken if result == SUCCESS} == KINDS
    assert_nothing_lost(logs)

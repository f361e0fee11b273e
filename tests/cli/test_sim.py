"""`gpuquota sim` shows the cards that were asked for, behaves as the command would, and leaves nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ROOT, GiB, MiB, wait_until
from support.box import GPUQUOTA

pytestmark = pytest.mark.simulated

CARDS = """
import pynvml
pynvml.nvmlInit()
cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
assert all("Simulated" in pynvml.nvmlDeviceGetName(card) for card in cards)
print([pynvml.nvmlDeviceGetMemoryInfo(card).total >> 30 for card in cards])
"""

FREE_AND_TOTAL = f"""
import sys; sys.path.insert(0, {str(ROOT / "tests/support")!r})
import puppet_main
puppet_main.open_context()
print(*puppet_main.mem_info())
"""


def start_shell(box, script, **options):
    """Returns `sim` and its machine's folder, once the script has run up to its `ready`."""
    script = f'ready() {{ dirname "$GPUQUOTA_DIR"; }}; {script}'
    sim = box.start(GPUQUOTA, "sim", "--", "sh", "-c", script, options={"stdin": subprocess.PIPE} | options)
    box.on_close(sim.stdin.close)
    wait_until(lambda: sim.stdout_text.endswith("\n") or sim.poll() is not None)
    return sim, Path(sim.stdout_text.splitlines()[0])


def processes_on(folder):
    return [
        process.info["cmdline"]
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("GPUQUOTA_SIM", "").startswith(str(folder))
    ]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [([], [16]), (["--gpus", "2x8GiB, 24gb"], [8, 8, 24]), (["--gpus", "none"], [])],
)
def test_cards_are_those_asked_for(box, flags, sizes):
    assert box.gpuquota("sim", *flags, "--", sys.executable, "-c", CARDS).stdout == f"{sizes}\n"


def test_nothing_is_capped_unless_it_asks(box):
    def free_and_total(*prefix):
        sim = ["sim", "--context", "100MiB", "--reserved", "300MiB", "--", *prefix]
        return [int(word) for word in box.gpuquota(*sim, sys.executable, "-c", FREE_AND_TOTAL).stdout.split()]

    assert free_and_total()[0] == 16 * GiB - 400 * MiB
    assert free_and_total("env", "GPUQUOTA_LIMIT=2GiB") == [2 * GiB - 100 * MiB, 2 * GiB]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpus", "16"], "no unit"),
        (["--gpus", "16GiB,"], "empty"),
        (["--gpus", "999999999x1GiB"], "at most 16"),
        (["--reserved", "16GiB"], "reserve"),
        (["--set", "pool_ipc=maybe"], "works, refused, absent"),
    ],
)
def test_bad_option_is_wrong_usage_and_names_the_cause(box, flags, cause):
    done = box.gpuquota("sim", *flags, "--", "echo", "ran", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill $$"], -signal.SIGTERM),
        (["nowhere"], 127),
        (["/"], 126),
    ],
)
def test_it_ends_as_the_command_did(box, command, status):
    assert box.gpuquota("sim", "--", *command, check=False).returncode == status


def test_stdin_and_other_descriptors_reach_the_command(box):
    read_end, write_end = os.pipe()
    sim, folder = start_shell(box, f"ready; cat > /dev/fd/{write_end}", pass_fds=[write_end])
    os.close(write_end)
    sim.stdin.write(b"through")
    sim.stdin.close()
    with open(read_end, "rb") as pipe:
        assert pipe.read() == b"through"
    assert sim.wait() == 0 and not folder.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_reaches_the_command(box, number):
    sim, folder = start_shell(box, f"trap 'exit 7' {int(number)}; ready; while :; do sleep 0.05; done")
    sim.send_signal(number)
    assert sim.wait() == 7 and not folder.exists()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_brokers_end_with_it_even_if_it_is_killed(box, ending):
    sim, folder = start_shell(
        box,
        "gpuquota run --limit 1GiB -- true; mkdir other;"
        "GPUQUOTA_DIR=$PWD/other GPUQUOTA_STATE_DIR=$PWD/other gpuquota serve & ready; exec cat",
    )
    wait_until(
        lambda: sum(bool({"serve", "gpuquota.broker"} & set(words)) for words in processes_on(folder)) == 2
    )

    sim.stdin.close() if ending == "exit" else sim.kill()
    sim.wait()
    assert ending == "kill" or not folder.exists()
    wait_until(lambda: not folder.exists() and not processes_on(folder), "nothing is left")

"""Most tests start on a card that has passed the pool self-test, as every job but a machine's first does.

A broker would otherwise run it in the background, and take memory while the test counts the card's.
Where no pass can be stored, or the test has lost it, `Box.serve` waits for the self-test to end.
"""

import contextlib
import functools
import json
from pathlib import Path

import psutil

from gpuquota.simulator.machine import Machine
from gpuquota.simulator.switches import SWITCHES
from support import GiB, MiB, wait_until

# The switches that change what the self-test finds.
_TELLING = ("driver", "nvml", "pool_", "import", "killed_", "free_under_", "large_import", "cgroup_limits")


@functools.cache
def _stored_pass():
    from support.box import Box  # which imports this

    with contextlib.closing(Box(Machine([16 * GiB]), 256 * MiB, 16 * GiB)) as box:
        box.is_tested = False
        box.serve()
        wait_until(lambda: box.status()["gpus"][0]["self_test"] == "passed", "the self-test has passed")
        (path,) = Path(box.env()["GPUQUOTA_STATE_DIR"]).glob("self-test-*")
        return path.read_text()


def store_pass(machine, folder):
    """Does nothing where the switches might give another verdict."""
    switches = machine.switches
    if any(name.startswith(_TELLING) and value != SWITCHES[name].default for name, value in switches.items()):
        return
    entry = json.loads(_stored_pass())
    entry["verdict"]["context_bytes"] = switches["context_bytes"]
    for index in range(len(machine.gpus)):
        Path(folder, f"self-test-{machine.uuid(index)}.json").write_text(json.dumps(entry))


def pass_parking(box):
    """Before the first broker: every card has passed the self-test of parking."""
    folder, machine = Path(box.env()["GPUQUOTA_STATE_DIR"]), box.machine
    folder.mkdir(parents=True, exist_ok=True)
    entry = {"driver": json.loads(_stored_pass())["driver"], "verdict": {}}
    for index in range(len(machine.gpus)):
        (folder / f"parking-test-{machine.uuid(index)}.json").write_text(json.dumps(entry))


def is_testing(status):
    """Whether the broker of this status tests a card, or still has the holder that did."""
    if any("running" in (gpu["self_test"], gpu.get("parking")) for gpu in status["gpus"]):
        return True
    return not status["jobs"] and bool(psutil.Process(status["broker"]["pid"]).children())

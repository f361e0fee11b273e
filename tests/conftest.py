"""Fixtures for every test. With --gpu, `box` has a real card in place of the simulated ones."""

import signal
import sys

import pytest

from support import ROOT, GiB, MiB
from support.box import Box

# These are about the broker's files and sockets, and the command's arguments and signals.
CARDLESS = ("tests/broker/", "tests/cli/", "tests/shim/test_wire.py")

# Under PYTHONDONTWRITEBYTECODE, each worker of each run would rewrite the asserts of every test anew.
sys.dont_write_bytecode = False


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the first real GPU, which must be idle")


def pytest_configure():
    # Under nohup or in a script's background these are ignored, and children would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_ignore_collect(collection_path, config):
    """The cluster's tests must be asked for. They are not even imported, since they need an extra."""
    if collection_path == ROOT / "tests/system/kubernetes" and config.getoption("markexpr") != "kubernetes":
        return True
    return None


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if config.getoption("--gpu"):
            is_marked = any(map(item.get_closest_marker, ("simulated", "machine", "cardless")))
            return "box" in item.fixturenames and not is_marked and not item.nodeid.startswith(CARDLESS)
        return not item.get_closest_marker("real")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    if hasattr(config, "workerinput"):  # the longest first, or one worker would run the last of them alone
        items.sort(key=lambda item: -_seconds_allowed(item))


def _seconds_allowed(item):
    mark = item.get_closest_marker("timeout")
    return mark.args[0] if mark and mark.args else 0


@pytest.fixture
def box(request):
    """One 16 GiB card whose context costs 256 MiB. `@pytest.mark.machine(...)` takes `Machine`'s arguments.

    A test with neither that mark nor `simulated` also runs on a real card, so it takes its sizes from
    `box.context_bytes` and `box.card_bytes`, and compares NVML's figures by `box.about`.
    """
    if request.config.getoption("--gpu"):
        from real.verdict import known_pass
        from support.real_machine import RealMachine, describe_card

        request.node.user_properties.append(("card", describe_card()))
        machine = RealMachine(known_pass())
        box = Box(machine, machine.context_bytes, machine.card_bytes)
    else:
        from gpuquota.simulator.machine import Machine

        mark = request.node.get_closest_marker("machine")
        arguments = {"gpus": [16 * GiB], "context_bytes": 256 * MiB} | (mark.kwargs if mark else {})
        card_bytes = arguments["gpus"][0] - arguments.get("reserved_bytes", 0) if arguments["gpus"] else 0
        box = Box(Machine(**arguments), arguments["context_bytes"], card_bytes)
    yield box
    box.close()


@pytest.fixture(params=["direct", "pool"])
def allocator(request):
    """Runs the test once for each backing."""
    return request.param

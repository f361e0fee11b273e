"""A real Ray cluster of two nodes, each with its own cards and broker."""

import json
import os
import sys
from pathlib import Path

import pytest

from gpuquota.simulator.machine import Machine
from support import GiB, greedy
from support.puppet import PROGRAM

pytestmark = [pytest.mark.frameworks, pytest.mark.machine(gpus=[8 * GiB]), pytest.mark.timeout(400)]

LOOPBACK = 'ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost; "$@"'
QUIET = {
    "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    "PYTHONPATH": str(Path(PROGRAM).parent),
}


def test_ray_places_by_size_and_the_limit_holds_in_reused_workers(box):
    if os.geteuid():
        pytest.skip("only root can make a private network")
    greedy.need("ip")
    with Machine([12 * GiB] * 2) as second:
        # The first node was started in a job, whose terms are not its tasks'.
        outer = box.variables(limit="8GiB", request="7GiB", scope="process", gpus=2, name="node")
        nodes = json.dumps([box.machine.env | QUIET | outer, second.env | QUIET])
        # With no route out, nothing can report usage or look for a cloud. The pid namespace ends the nodes.
        private = [
            "unshare",
            "-npuf",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            LOOPBACK,
            "-",
        ]
        done = box.run(*private, sys.executable, Path(__file__).with_name("ray_cluster.py"), nodes, **QUIET)
    assert done.stdout.endswith("all held\n")


def test_task_that_the_first_release_pickled_finds_its_functions(box):
    code = """
        import puppet_main as cuda
        from gpuquota.clients.ray import _turn
        with _turn(2 << 30):
            cuda.open_context()
            print(cuda.mem_info()[1], __import__("gpuquota").Client().status().jobs[0].name)"""
    assert box.python(code, limit=2 * GiB, name="embed", job="", **QUIET).stdout == f"{2 * GiB} embed\n"

"""The cluster leaves the machine that runs these tests as it was."""

import os
import subprocess
import sys

import psutil
import pytest

from support import ROOT, wait_until
from system.kubernetes import node
from system.kubernetes.cluster import Cluster

pytestmark = pytest.mark.kubernetes

STARTS_A_NODE = """
import signal
from system.kubernetes.cluster import Cluster, new_box
Cluster(new_box()).node.run("sh", "-c", "setsid sleep 600 &")
print("started", flush=True)
signal.pause()
"""


def test_no_setting_cgroup_or_folder_has_changed_and_no_image_was_pulled(cluster, deployment, machine_before):
    assert node.machine_state() == machine_before
    reasons = {event["reason"] for event in cluster.items("/api/v1/events")}
    assert "Started" in reasons and "Pulling" not in reasons


def test_kubelet_is_not_started_where_it_could_write_to_the_machine(box):
    cluster = Cluster(box)
    cluster.node.run("mount", "-o", "remount,bind,rw", "/dev")
    with pytest.raises(AssertionError, match="the node can write /dev"):
        cluster.start("kubelet")
    assert not cluster.daemons


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make the namespaces")
def test_node_ends_when_its_test_is_killed(box):
    options = {"stdout": subprocess.PIPE}
    test = box.start(
        sys.executable, "-c", STARTS_A_NODE, PYTHONPATH=ROOT / "tests", TMPDIR=box.folder, options=options
    )
    with test.stdout:
        assert test.stdout.readline() == b"started\n", test.stderr_text
    processes = psutil.Process(test.pid).children(recursive=True)
    assert len(processes) == 3  # unshare, the node's pid 1, and the daemon
    test.kill()
    wait_until(lambda: not any(process.is_running() for process in processes[1:]), "the node has ended")

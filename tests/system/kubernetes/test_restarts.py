"""Pods run on, still capped, whatever restarts under them."""

from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB
from support.box import GPUQUOTA
from system.kubernetes.cluster import RESOURCE_API

pytestmark = pytest.mark.kubernetes


def restart(cluster, deployment, part):
    if part in cluster.daemons:
        cluster.kill(part)
        cluster.start(part)
    else:
        old = deployment.container(part)
        deployment.signal(part, "SIGKILL")
        cluster.wait(lambda: deployment.container(part) not in (None, old), f"the {part} runs again")


@pytest.mark.parametrize("part", ["driver", "broker", "kubelet"])
def test_killed_part_leaves_pods_running_and_capped_and_new_ones_start(cluster, deployment, pod, part):
    old = pod("old", "4Gi")
    assert old.probe.ask(1 * GiB).result == SUCCESS
    job = deployment.jobs()["team/old"]
    restart(cluster, deployment, part)
    pod("new", "2Gi").probe.assert_capped(2 * GiB)
    old.probe.assert_capped(4 * GiB)
    after = deployment.jobs()["team/old"]
    assert (after["id"], after["pids"], after["gpus"][0]["used_bytes"]) == (job["id"], job["pids"], 4 * GiB)


def test_bad_config_keeps_the_daemon_sets_pod_from_being_ready(cluster, deployment, pod):
    def brokers_status():
        (own,) = cluster.items("/api/v1/namespaces/gpuquota/pods")
        return own["status"]["containerStatuses"][0]

    deployment.configure('qouta = "4GiB"')
    restarts = brokers_status()["restartCount"]
    deployment.signal("broker", "SIGKILL")
    cluster.wait(lambda: brokers_status()["restartCount"] > restarts, "it has been started again")

    def has_failed_again():
        status = brokers_status()
        assert not status["ready"]
        return status["restartCount"] > restarts + 1

    cluster.wait(has_failed_again, "it has failed")
    cluster.kubectl("delete", "configmap", "--namespace=gpuquota", "gpuquota")
    deployment.config = ""
    cluster.wait(lambda: brokers_status()["ready"], "it is ready")


def test_pod_deleted_by_force_keeps_its_claim_while_it_uses_the_gpu(cluster, deployment, pod):
    def looks_in_vain():
        calls = deployment.calls()
        return sum(
            "/slow-gpu" in call["requestURI"] and call["responseStatus"]["code"] == 404 for call in calls
        )

    command = ["sh", "-c", "trap 'touch /dev/shm/told' TERM; probe /test.sock & wait; wait"]
    slow = pod("slow", "4Gi", containers=[{"command": command}])
    assert slow.probe.ask(1 * GiB).result == SUCCESS
    slow.delete("?gracePeriodSeconds=600")
    cluster.wait(Path(f"/proc/{slow.probe.pid}/root/dev/shm/told").exists, "its grace has begun")
    slow.delete("?gracePeriodSeconds=0")
    cluster.wait(lambda: not cluster.items(f"{RESOURCE_API}/resourceclaims"), "its claim has gone")
    restart(cluster, deployment, "driver")
    cluster.wait(lambda: looks_in_vain() > 1, "the driver has seen that, and has looked again")
    assert deployment.jobs()["team/slow"]["state"] == "running"
    slow.probe.assert_capped(4 * GiB)
    slow.probe.close()  # which ends the pod


def test_claim_that_vanished_while_gpuquota_was_away_is_cleaned_up_and_others_stay(cluster, deployment, pod):
    stays = pod("stays", "4Gi")
    assert stays.probe.ask(1 * GiB).result == SUCCESS
    checkpoint = cluster.node.path("/var/lib/kubelet/dra_manager_state")
    without_the_other = checkpoint.read_bytes()
    goes = pod("goes", "4Gi")
    goes.probe.assert_capped(4 * GiB)
    deployment.stop()
    assert stays.probe.ask(3 * GiB).result == OUT_OF_MEMORY

    # A kubelet that has forgotten the claim leaves it to the driver to notice.
    cluster.kill("kubelet")
    checkpoint.write_bytes(without_the_other)
    goes.delete("?gracePeriodSeconds=0")
    cluster.wait(lambda: len(cluster.items(f"{RESOURCE_API}/resourceclaims")) == 1, "its claim has gone")
    cluster.start("kubelet")
    deployment.start()

    cluster.wait(lambda: "released team/goes" in deployment.log("driver"), "the driver has noticed")
    cluster.wait(lambda: list(deployment.jobs()) == ["team/stays"], "its job has gone")
    assert goes.probe.held() == {}
    stays.probe.assert_capped(4 * GiB)


def test_nodes_own_broker_is_told_of_running_pods_and_of_one_deleted_while_it_was_down(
    cluster, deployment, pod
):
    old = pod("old", "4Gi")
    assert old.probe.ask(1 * GiB).result == SUCCESS
    deployment.stop()
    # This broker knows nothing of the last one's jobs.
    for path in cluster.node.path("/var/lib/gpuquota").glob("store.*"):
        path.unlink()
    broker = cluster.node.start(GPUQUOTA, "serve", **cluster.node.driver_env)
    try:
        cluster.wait(lambda: deployment.status().get("broker"), "the broker answers")
        assert old.probe.ask(3 * GiB).result == OUT_OF_MEMORY
        deployment.apply("--node-broker", "--file", "daemonset.yaml")
        deployment.start()
        assert not deployment.container("broker")
        cluster.wait(lambda: "restored team/old" in deployment.log("driver"), "the broker has been told")
        new = pod("new", "2Gi")
        new.probe.assert_capped(2 * GiB)
        old.probe.assert_capped(4 * GiB)

        cluster.node.kill(broker)
        new.delete()
        cluster.wait(new.is_gone, "the pod has gone")
        broker = cluster.node.start(GPUQUOTA, "serve", **cluster.node.driver_env)
        cluster.wait(lambda: list(deployment.jobs()) == ["team/old"], "its job has gone")
    finally:
        deployment.stop()
        cluster.node.kill(broker)
        deployment.apply("--file", "daemonset.yaml")
        deployment.start()

"""What a claim gets, and what it waits for."""

import json

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value
from support.box import GPUQUOTA
from system.kubernetes import images, nvidia
from system.kubernetes.cluster import CONTEXT_BYTES, RESOURCE_API
from system.kubernetes.pods import Probe, request_for

pytestmark = pytest.mark.kubernetes
UNPREPARED = "FailedPrepareDynamicResources"


def test_printed_example_runs_and_the_brokers_container_can_test_the_cards(cluster, deployment):
    assert cluster.log("default", "gpuquota-example", "example") == "This pod's GPU has 4 GiB\n"
    wait_for_value(lambda: [gpu["self_test"] for gpu in deployment.status()["gpus"]], ["passed"] * 2)


def test_containers_of_different_uids_are_one_job_with_the_claims_limit(deployment, pod):
    users = [{"securityContext": {"runAsUser": uid}} for uid in (1000, 2000)]
    first, second = pod("chat", "4Gi", card=1, containers=users).probes
    assert first.ask(2 * GiB) == second.ask() == (SUCCESS, 4 * GiB, 1)
    room_bytes = 2 * GiB - 2 * CONTEXT_BYTES
    assert second.ask(room_bytes + 2 * MiB).result == OUT_OF_MEMORY
    assert second.ask(room_bytes).result == SUCCESS
    assert first.ask(2 * MiB).result == OUT_OF_MEMORY
    assert (first.held(), second.held()) == ({1: 2 * GiB + CONTEXT_BYTES}, {1: 2 * GiB - CONTEXT_BYTES})

    status = deployment.status()
    (job,) = status["jobs"]
    assert (job["name"], job["user"], len(job["pids"]), job["denials"]) == ("team/chat", "ns:team", 2, 2)
    (share,) = job["gpus"]
    assert (share["used_bytes"], share["estimated"], status["unmanaged"]) == (4 * GiB, False, [])


def test_claims_of_4_10_and_10_run_and_one_of_12_is_pending_until_a_pod_is_deleted(pod):
    running = []
    for name, size in {"four": 4, "ten": 10, "other-ten": 10}.items():
        running.append(pod(name, f"{size}Gi"))
        running[-1].probe.assert_capped(size * GiB)
    small, *large = running
    last = pod("twelve", "12Gi")
    last.assert_waits("FailedScheduling", "cannot allocate all claims")

    (alone,) = (each for each in large if each.probe.held().keys() != small.probe.held().keys())
    alone.delete()
    last.probe.assert_capped(12 * GiB)


def test_job_outside_keeps_its_guarantee_and_a_pod_waits_for_its_room(cluster, deployment, pod, request):
    outside = Probe(cluster)
    request.addfinalizer(outside.close)
    run = [GPUQUOTA, "run", "--limit", "10GiB", "--name", "train", "--device", "0", "--"]
    cluster.node.start(*run, cluster.box.folder / "probe", outside.address, **cluster.node.driver_env)
    assert outside.ask().result == SUCCESS

    pod("beside", "4Gi", card=0).probe.assert_capped(4 * GiB)
    late = pod("late", "8Gi", card=0)  # the scheduler knows nothing of the job outside
    late.assert_waits(UNPREPARED, "8.0 GiB", "GPU 0")
    assert deployment.jobs()["team/late"]["state"] == "waiting"
    outside.assert_capped(10 * GiB)

    deployment.gpuquota("stop", "train")
    late.probe.assert_capped(8 * GiB)


def test_root_in_a_pod_reaches_only_its_own_job_and_its_variables_lift_no_cap(cluster, deployment, pod):
    variables = {"LD_AUDIT": "", "GPUQUOTA_LIMIT": "15GiB", "GPUQUOTA_DIR": "/tmp", "GPUQUOTA_JOB": "mine"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    in_spec = pod("in-spec", "2Gi", containers=[{"env": env}])
    command = ["env", "GPUQUOTA_LIMIT=15GiB", "GPUQUOTA_JOB=mine", "probe", "/test.sock"]
    in_command = pod("in-command", "2Gi", containers=[{"command": command}])
    idles = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]
    pod("root", "2Gi", containers=[{"image": images.OURS, "command": idles}])
    for each in (in_spec, in_command):
        each.probe.assert_capped(2 * GiB)

    def inside(*command):
        return cluster.kubectl("exec", "--namespace=team", "root", "--", *command, check=False)

    cluster.wait(lambda: inside("id", "-u").stdout == "0\n", "the pod runs")
    assert inside("ls", "/run/gpuquota").stdout.split() == ["control.sock", "shim.sock"]
    seen = json.loads(inside("gpuquota", "status", "--json").stdout)
    assert [job["name"] for job in seen["jobs"]] == ["team/root"]
    jobs = deployment.jobs()
    for words in (["stop", jobs["team/in-spec"]["id"]], ["resize", jobs["team/root"]["id"], "--limit=8GiB"]):
        refused = inside("gpuquota", *words)
        assert refused.returncode and "cannot be done in a pod" in refused.stderr, refused
    in_spec.probe.assert_capped(2 * GiB)
    assert deployment.jobs()["team/root"]["gpus"][0]["limit_bytes"] == 2 * GiB


def test_namespaces_quota_holds_its_own_pods_back_and_no_others(deployment, pod):
    deployment.configure('[namespaces.small]\nquota = "5GiB"\n')
    first, other = pod("first", "4Gi", namespace="small"), pod("other", "6Gi")
    first.probe.assert_capped(4 * GiB)
    second = pod("second", "4Gi", namespace="small")
    second.assert_waits(UNPREPARED, "quota", "small", "5.0 GiB")
    other.probe.assert_capped(6 * GiB)
    first.delete()
    second.probe.assert_capped(4 * GiB)


def test_claim_of_two_gpus_has_the_limit_that_the_scheduler_gave_it_on_each(cluster, deployment, pod):
    takes_one = {"resources": {"claims": [{"name": "gpu", "request": "gpu1"}]}}
    probe, other = pod("pair", "3Gi", "5Gi", containers=[{}, takes_one]).probes
    assert other.ask() == (SUCCESS, 5 * GiB, 1)
    other.close()
    cluster.wait(lambda: not other.held(), "its process has ended")
    assert probe.ask().cards == 2
    (claim,) = cluster.items(f"{RESOURCE_API}/resourceclaims")
    given = {
        result["device"]: result["request"] for result in claim["status"]["allocation"]["devices"]["results"]
    }
    for card in (0, 1):
        request = given[cluster.box.machine.uuid(card).lower()]
        probe.assert_capped({"gpu0": 3 * GiB, "gpu1": 5 * GiB}[request], card)
    assert list(deployment.jobs()) == ["team/pair"]


def test_shared_claim_outlasts_a_pod_that_never_started_and_takes_the_name_of_the_next(
    cluster, deployment, pod
):
    claims = f"{RESOURCE_API}/namespaces/team/resourceclaims"
    devices = {"requests": [request_for("gpu", "4Gi")]}
    cluster.create(claims, {"metadata": {"name": "ours"}, "spec": {"devices": devices}})
    try:
        first = pod("first", shared="ours")
        assert first.probe.ask().result == SUCCESS
        job_id = deployment.jobs()["team/first"]["id"]
        typo = {"name": "settings", "configMap": {"name": "mistyped"}}
        mounts = {"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]}
        broken = pod("broken", shared="ours", volumes=[typo], containers=[mounts])
        broken.assert_waits("FailedMount", "mistyped")
        broken.delete()
        cluster.wait(broken.is_gone, "the pod has gone")
        assert "unprepared team/ours" in deployment.log("driver")  # the kubelet's mistake
        assert deployment.jobs()["team/first"]["id"] == job_id
        first.probe.assert_capped(4 * GiB)

        second = pod("second", shared="ours")
        assert second.probe.ask().result == OUT_OF_MEMORY
        first.delete()
        cluster.wait(first.is_gone, "the pod has gone")
        wait_for_value(
            lambda: [(name, job["id"]) for name, job in deployment.jobs().items()], [("team/second", job_id)]
        )
    finally:
        cluster.call("DELETE", f"{claims}/ours")


def test_request_that_would_crash_the_scheduler_is_refused(cluster, deployment):
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpuquota", "count": 2}}
    claim = {"metadata": {"name": "two"}, "spec": {"devices": {"requests": [request]}}}
    with pytest.raises(AssertionError, match=r"422.*distinctAttribute"):
        cluster.create(f"{RESOURCE_API}/namespaces/team/resourceclaims", claim)


def test_parameters_set_a_lower_request_and_parking_and_a_bad_one_is_named(deployment, pod):
    bad = pod("bad", "1Gi", parameters={"priority": "urgent"})
    probe = pod("notebook", "4Gi", parameters={"request": "1Gi", "parkAfter": "1h"}).probe
    probe.assert_capped(4 * GiB)
    assert deployment.jobs()["team/notebook"]["gpus"][0]["request_bytes"] == 1 * GiB

    deployment.gpuquota("park", "team/notebook")
    assert probe.held() == {}
    probe.assert_capped(4 * GiB)
    bad.assert_waits(UNPREPARED, "parameter priority", "urgent")


def test_pod_does_not_start_without_nvidias_spec_and_is_told_the_cure(cluster, deployment, pod):
    machine = cluster.box.machine
    cluster.node.path(nvidia.SPEC).unlink()
    try:
        waiting = pod("early", "4Gi", card=0)
        waiting.assert_waits(UNPREPARED, f"nvidia.com/gpu={machine.uuid(0)}", "nvidia-ctk cdi generate")
        assert deployment.jobs() == {}
    finally:
        cluster.node.write(nvidia.SPEC, nvidia.spec(machine))
    waiting.probe.assert_capped(4 * GiB)

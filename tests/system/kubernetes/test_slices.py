"""What the driver publishes, and the rights that it needs."""

import json

import pytest

from support import GiB, wait_for_value
from system.kubernetes import settings
from system.kubernetes.cluster import PATIENCE_SECONDS

pytestmark = pytest.mark.kubernetes


def allowed(cluster, user):
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
    path = cluster.node.write("/run/review.json", json.dumps(review | {"spec": {"namespace": "gpuquota"}}))
    answer = cluster.kubectl(
        "create", f"--as={user}", "--validate=false", "--output=json", "--filename", path
    )
    rules = json.loads(answer.stdout)["status"]["resourceRules"]
    return {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}


def test_slices_follow_the_config_and_a_lost_card_with_just_the_printed_rights(cluster, deployment, pod):
    machine = cluster.box.machine
    first, second = map(machine.uuid, (0, 1))
    deployment.configure('headroom = "3GiB"\n')
    wait_for_value(deployment.offers, {first: "13Gi", second: "13Gi"}, PATIENCE_SECONDS)
    machine.set("lost_gpu", 0)
    try:
        wait_for_value(deployment.offers, {second: "13Gi"}, PATIENCE_SECONDS)
        probe = pod("whole", "13Gi").probe
        probe.assert_capped(13 * GiB)
        assert list(probe.held()) == [1]
    finally:
        machine.set("lost_gpu", -1)
    wait_for_value(deployment.offers, {first: "13Gi", second: "13Gi"}, PATIENCE_SECONDS)

    calls = deployment.calls()
    assert not [call for call in calls if call["responseStatus"]["code"] == 403]
    used = {(call["verb"], call["objectRef"]["resource"]) for call in calls}
    assert allowed(cluster, settings.ACCOUNT) - allowed(cluster, f"{settings.ACCOUNT}-of-nobody") == used

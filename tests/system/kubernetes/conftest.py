"""One cluster for all tests, with gpuquota in it. After each test, nothing of its pods may be left."""

import contextlib
import functools

import pytest

from support import wait_for_value
from system.kubernetes import node
from system.kubernetes.cluster import PATIENCE_SECONDS, Cluster, new_box
from system.kubernetes.deployment import Deployment
from system.kubernetes.pods import NAMESPACES, Pod

_CLUSTER = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := item.config.stash.get(_CLUSTER, None)):
        report.sections.append(("The cluster", cluster.describe()))
    return report


@pytest.fixture(scope="session")
def machine_before():
    return node.machine_state()


@pytest.fixture(scope="session")
def cluster(request, machine_before):
    box = new_box()
    request.addfinalizer(box.close)
    cluster = request.config.stash[_CLUSTER] = Cluster(box)
    request.addfinalizer(functools.partial(request.config.stash.__delitem__, _CLUSTER))
    cluster.boot()
    for name in NAMESPACES:
        cluster.create("/api/v1/namespaces", {"metadata": {"name": name}})
    return cluster


@pytest.fixture(scope="session")
def deployment(cluster):
    """All that is printed has been applied, and the example pod in it has ended."""
    deployment = Deployment(cluster)
    deployment.apply()
    deployment.start()
    example = "/api/v1/namespaces/default/pods/gpuquota-example"
    cluster.wait(lambda: cluster.get(example)["status"]["phase"] in ("Succeeded", "Failed"), "it has ended")
    wait_for_value(deployment.leftovers, [], PATIENCE_SECONDS)
    return deployment


@pytest.fixture
def pod(cluster, deployment):
    """Makes a `Pod`, and does not wait for it."""
    pods = []

    def make(*arguments, **keywords):
        pods.append(Pod(cluster, *arguments, **keywords))
        return pods[-1]

    yield make
    with contextlib.ExitStack() as stack:
        for made in pods:
            made.delete()
            for probe in made.probes:
                stack.callback(probe.close)
        if deployment.config:
            deployment.configure("")
        cluster.wait(lambda: all(made.is_gone() for made in pods), "the pods have gone")
        wait_for_value(deployment.leftovers, [], PATIENCE_SECONDS)

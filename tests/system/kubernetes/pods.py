"""A test's pods. Each container runs probe.c, which the test tells what to allocate."""

import contextlib
import os
import select
import socket
import struct
from typing import NamedTuple

from support import OUT_OF_MEMORY, SUCCESS, MiB
from system.kubernetes import images
from system.kubernetes.cluster import PATIENCE_SECONDS, RESOURCE_API

NAMESPACES = ("team", "small")


class Answer(NamedTuple):
    result: int
    total_bytes: int
    cards: int


class Probe:
    """The test's end of one probe.c. It follows one process, so a container's restart breaks it."""

    def __init__(self, cluster):
        self._cluster, self._stream = cluster, None
        self.address = cluster.box.socket_path()
        self._sockets = contextlib.ExitStack()
        self.close = self._sockets.close
        self._listener = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(self.address)
        self._listener.listen()
        os.chmod(self.address, 0o666)

    def has_started(self):
        return bool(self._stream or select.select([self._listener], [], [], 0)[0])

    def ask(self, size_bytes=0, card=0):
        """Opens a context on the card, as the process numbers them, and allocates."""
        if not self._stream:
            self._cluster.wait(self.has_started, "the probe has started")
            connection = self._sockets.enter_context(self._listener.accept()[0])
            connection.settimeout(PATIENCE_SECONDS)
            self.pid = struct.unpack("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            self._stream = self._sockets.enter_context(connection.makefile("rw"))
        print(card, size_bytes, file=self._stream, flush=True)
        line = self._stream.readline()
        assert line, "the probe has ended"
        return Answer(*map(int, line.split()))

    def held(self):
        """What the cards themselves count for this process, by their index on the node."""
        machine = self._cluster.box.machine
        return {card: held for card in (0, 1) if (held := machine.process_bytes(card).get(self.pid))}

    def assert_capped(self, limit_bytes, card=0):
        """As a job's only process, it sees its limit, gets all of it, and is refused the next page."""
        assert self.ask(card=card)[:2] == (SUCCESS, limit_bytes)
        room_bytes = limit_bytes - list(self.held().values())[card]
        assert self.ask(room_bytes + 2 * MiB, card).result == OUT_OF_MEMORY
        assert self.ask(room_bytes, card).result == SUCCESS
        assert self.ask(2 * MiB, card).result == OUT_OF_MEMORY
        assert list(self.held().values())[card] == limit_bytes


class Pod:
    """Its claim has a GPU for each size, or is `shared`. `containers` has their unusual fields."""

    def __init__(
        self,
        cluster,
        name,
        *sizes,
        namespace="team",
        card=None,
        parameters=None,
        containers=({},),
        shared=None,
        volumes=(),
    ):
        self._cluster, self.name = cluster, name
        self.path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        self.probes = [Probe(cluster) for _ in containers]
        self.probe = self.probes[0]

        devices = {"requests": [request_for(f"gpu{n}", size, card) for n, size in enumerate(sizes)]}
        if len(sizes) > 1:  # a request's own `count` would crash the scheduler of 1.34.3
            devices["constraints"] = [{"distinctAttribute": "gpuquota/uuid"}]
        if parameters:
            devices["config"] = [{"opaque": {"driver": "gpuquota", "parameters": parameters}}]
        source = {"resourceClaimName": shared}
        if not shared:
            template = {"metadata": {"generateName": f"{name}-"}, "spec": {"spec": {"devices": devices}}}
            made = cluster.create(f"{RESOURCE_API}/namespaces/{namespace}/resourceclaimtemplates", template)
            source = {"resourceClaimTemplateName": made["metadata"]["name"]}

        spec = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "resourceClaims": [{"name": "gpu"} | source],
            "volumes": [
                {"name": f"c{n}", "hostPath": {"path": probe.address}} for n, probe in enumerate(self.probes)
            ],
            "containers": [_container(f"c{n}") | fields for n, fields in enumerate(containers)],
        }
        spec["volumes"] += volumes
        pod = cluster.create(self.path.rpartition("/")[0], {"metadata": {"name": name}, "spec": spec})
        self._events = f"/api/v1/events?fieldSelector=involvedObject.uid%3D{pod['metadata']['uid']}"

    def assert_waits(self, reason, *words):
        """It is Pending with nothing started, and has an event of that reason with all these words."""

        def has_event():
            assert not self.probe.has_started(), f"{self.name} has started"
            events = [event for event in self._cluster.items(self._events) if event["reason"] == reason]
            return any(all(word in event["message"] for word in words) for event in events)

        self._cluster.wait(has_event, f"{self.name} has the event {reason}, with {words}")
        assert self._cluster.get(self.path)["status"]["phase"] == "Pending"

    def delete(self, query=""):
        self._cluster.call("DELETE", self.path + query)

    def is_gone(self):
        return not self._cluster.get(self.path)


def request_for(name, size, card=None):
    exactly = {"deviceClassName": "gpuquota", "capacity": {"requests": {"memory": size}}}
    if card is not None:
        exactly["selectors"] = [{"cel": {"expression": f'device.attributes["gpuquota"].index == {card}'}}]
    return {"name": name, "exactly": exactly}


def _container(name):
    return {
        "name": name,
        "image": images.WORKLOAD,
        "command": ["probe", "/test.sock"],
        "resources": {"claims": [{"name": "gpu"}]},
        "volumeMounts": [{"name": name, "mountPath": "/test.sock"}],
    }

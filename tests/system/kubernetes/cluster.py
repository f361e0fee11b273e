"""A real cluster of one node, with simulated cards and NVIDIA's part set up, but no gpuquota yet.

To try things by hand, as root: `PYTHONPATH=tests .venv/bin/python -m system.kubernetes.cluster`.
"""

import contextlib
import http.client
import json
import re
import shlex
import signal
import socket

from gpuquota.simulator.machine import Machine
from support import GiB, MiB, wait_until
from support.box import Box
from system.kubernetes import images, settings
from system.kubernetes.node import NAME, Node

CONTEXT_BYTES = 256 * MiB
PATIENCE_SECONDS = 60  # for any one step, also on a loaded machine
RESOURCE_API = "/apis/resource.k8s.io/v1"


def new_box():
    box = Box(Machine([16 * GiB] * 2, CONTEXT_BYTES), CONTEXT_BYTES, 16 * GiB)
    box.is_tested = False  # the broker's state is the node's, and it tests the cards itself
    return box


class Cluster:
    def __init__(self, box):
        self.box, self.node, self.daemons = box, Node(box), {}
        self._proxy = box.socket_path()

    def boot(self):
        settings.write(self.node)
        self.node.run(*settings.MAKE_KEY.split())
        for name in ("etcd", "containerd", "apiserver"):
            self.start(name)
        self.daemons["proxy"] = self.node.start("kubectl", "proxy", f"--unix-socket={self._proxy}")
        images.build_probe(self.box)
        self.ctr("images", "import", "--snapshotter=native", images.build(self.box))
        self.wait(lambda: self._request("GET", "/readyz")[0] == 200, "the API server is ready")
        for name in ("kubelet", "controllers", "scheduler"):
            self.start(name)
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        self.create("/apis/node.k8s.io/v1/runtimeclasses", runtime | {"handler": "nvidia"})
        self.wait(lambda: self.get("/api/v1/namespaces/default/serviceaccounts/default"), "pods may be made")
        self.wait(lambda: self.get(f"/api/v1/nodes/{NAME}"), "the node has joined")

    def start(self, name):
        if name == "kubelet":
            self.node.check_isolation()
        self.daemons[name] = self.node.start(*settings.COMMANDS[name].split())

    def kill(self, name):
        self.node.kill(self.daemons.pop(name))

    def wait(self, condition, what):
        def is_so():
            for name, daemon in self.daemons.items():
                assert daemon.poll() is None, f"{name} has ended"
            return condition()

        return wait_until(is_so, what, PATIENCE_SECONDS)

    def _request(self, method, path, body=None):
        """Through `kubectl proxy`, since a kubectl for each look would keep a core busy."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            if connection.sock.connect_ex(self._proxy):
                return None, b""
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, method, path, body=None):
        """The API's answer to an admin, or None if there is no such object."""
        status, answer = self._request(method, path, body)
        assert status in (200, 201, 202) or (status == 404 and method != "POST"), (path, status, answer)
        return None if status == 404 else json.loads(answer)

    def get(self, path):
        return self.call("GET", path)

    def create(self, path, body):
        return self.call("POST", path, body)

    def items(self, path):
        return self.get(path)["items"]

    def log(self, namespace, pod, container):
        status, text = self._request(
            "GET", f"/api/v1/namespaces/{namespace}/pods/{pod}/log?container={container}"
        )
        return text.decode() if status == 200 else ""

    def kubectl(self, *arguments, check=True):
        return self.node.run("kubectl", *arguments, check=check)

    def ctr(self, *arguments):
        return self.node.run("ctr", "--namespace=k8s.io", *arguments)

    def apply(self, text):
        return self.kubectl("apply", "--filename", self.node.write("/run/applied.yaml", text))

    def describe(self):
        """For a failure's report: the ends of all logs, the events and the pods."""
        logs = {name: daemon.stderr_text for name, daemon in self.daemons.items()}
        for path in sorted(self.node.path("/var/log/pods").glob("*/*/*.log")):
            with contextlib.suppress(FileNotFoundError):
                logs["/".join(path.parts[-3:])] = path.read_text(errors="replace")
        # Without the calls of a Go panic, which would push its cause out.
        tails = {
            name: re.findall(r"^(?!k8s.io|goroutine)\S.*", text, re.M)[-12:] for name, text in logs.items()
        }
        for kind, order in (("events", "lastTimestamp"), ("pods", "metadata.name")):
            listed = self.kubectl(
                "get", kind, "-A", f"--sort-by=.{order}", "--request-timeout=5s", check=False
            )
            tails[kind] = listed.stdout.splitlines()[-40:]
        return "\n".join(f"{name}: {line[:400]}" for name, lines in tails.items() for line in lines)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(new_box()) as box, contextlib.suppress(KeyboardInterrupt):
        cluster = Cluster(box)
        cluster.boot()
        variables = [f"{name}={value}" for name, value in cluster.node.env.items()]
        script = box.folder / "enter"
        script.write_text(
            f'#!/bin/sh\nexec {shlex.join(["env", "-i", *variables, *cluster.node.enter()])} "$@"\n'
        )
        script.chmod(0o755)
        print(f"Run a command on the node with: {script} COMMAND. Ctrl-C ends it all.", flush=True)
        signal.pause()

"""gpuquota in the cluster, as `gpuquota integrate kubernetes` prints it."""

import json

import yaml

from support.box import GPUQUOTA
from system.kubernetes import images, settings
from system.kubernetes.cluster import RESOURCE_API
from system.kubernetes.node import NAME

_OWN = "/api/v1/namespaces/gpuquota"


class Deployment:
    def __init__(self, cluster):
        self.cluster, self.node = cluster, cluster.node
        self.config = ""

    def gpuquota(self, *arguments):
        """The command, run by the node's root."""
        return self.node.run(GPUQUOTA, *arguments)

    def apply(self, *flags):
        """The one change is hostNetwork, since only the node's own network leads to the API server."""
        printed = self.gpuquota("integrate", "kubernetes", "--image", images.OURS, *flags).stdout
        documents = list(filter(None, yaml.safe_load_all(printed)))
        (daemon_set,) = (document for document in documents if document["kind"] == "DaemonSet")
        daemon_set["spec"]["template"]["spec"]["hostNetwork"] = True
        self.cluster.apply(yaml.safe_dump_all(documents))

    def start(self):
        self.cluster.kubectl("label", "node", NAME, "gpuquota=true")
        self.wait_until_serving()

    def stop(self):
        self.cluster.kubectl("label", "node", NAME, "gpuquota-")
        self.cluster.wait(lambda: not self.cluster.items(f"{_OWN}/pods"), "the DaemonSet's pod has gone")

    def wait_until_serving(self):
        def is_serving():
            if not (self.container("driver") and "registered with the kubelet" in self.log("driver")):
                return False
            return len(self.offers()) == 2 and self.status().get("broker")

        self.cluster.wait(is_serving, "the driver offers both cards")

    def container(self, name):
        """Its id while it runs, else None."""
        for pod in self.cluster.items(f"{_OWN}/pods"):
            for status in pod["status"].get("containerStatuses", []):
                if status["name"] == name and "running" in status["state"]:
                    return status["containerID"].removeprefix("containerd://")
        return None

    def signal(self, name, signal):
        self.cluster.ctr("tasks", "kill", "--signal", signal, self.container(name))

    def log(self, name):
        return self.cluster.log("gpuquota", self.cluster.items(f"{_OWN}/pods")[0]["metadata"]["name"], name)

    def configure(self, text):
        """Through the ConfigMap. The broker reads it again at SIGHUP."""
        head = {"apiVersion": "v1", "kind": "ConfigMap"}
        metadata = {"name": "gpuquota", "namespace": "gpuquota"}
        self.cluster.apply(json.dumps(head | {"metadata": metadata, "data": {"config.toml": text}}))
        self.config, volumes = text, self.node.path("/var/lib/kubelet/pods")

        def has_arrived():
            return [path.read_text() for path in volumes.glob("*/volumes/*/config/config.toml")] == [text]

        self.cluster.wait(has_arrived, "the broker's container has the config")
        self.signal("broker", "SIGHUP")

    def status(self):
        return json.loads(self.node.run(GPUQUOTA, "status", "--json", check=False).stdout or "{}")

    def jobs(self):
        return {job["name"]: job for job in self.status().get("jobs", [])}

    def calls(self):
        """The driver's, from the API server's audit log. The last line may be half written."""
        return list(map(json.loads, self.node.path(settings.AUDIT_LOG).read_text().split("\n")[:-1]))

    def offers(self):
        """The memory in the ResourceSlices, by UUID."""
        slices = self.cluster.items(f"{RESOURCE_API}/resourceslices")
        devices = [device for found in slices for device in found["spec"]["devices"]]
        return {d["attributes"]["uuid"]["string"]: d["capacity"]["memory"]["value"] for d in devices}

    def leftovers(self):
        """All that claims have on the cards, in the cluster and on the node."""
        machine = self.node.box.machine
        folders = ("/run/cdi", "/run/gpuquota/claims")
        found = [path.name for folder in folders for path in self.node.path(folder).glob("*")]
        # The driver keeps its one copy of the shim for the next pod.
        found += [path.name for path in self.node.path("/var/lib/kubelet/plugins/gpuquota").glob("*")][1:]
        found += [claim["metadata"]["name"] for claim in self.cluster.items(f"{RESOURCE_API}/resourceclaims")]
        found += [f"{used} bytes on GPU {card}" for card in (0, 1) if (used := machine.used_bytes(card))]
        return found or list(self.jobs())

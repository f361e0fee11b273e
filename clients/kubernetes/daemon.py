"""Puts the driver together, and runs its loops until a signal ends it."""

import fcntl
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from gpuquota.clients import kubernetes
from gpuquota.clients.api.channel import Alarm
from gpuquota.clients.kubernetes.broker import Broker
from gpuquota.clients.kubernetes.cluster import Cluster
from gpuquota.clients.kubernetes.kubelet import Plugin
from gpuquota.clients.kubernetes.log import Log
from gpuquota.clients.kubernetes.preparing import Preparer
from gpuquota.clients.kubernetes.slices import Publisher
from gpuquota.clients.kubernetes.specs import Specs
from gpuquota.quota.errors import Error

_PAUSE_SECONDS = 2
_SWEEP_PAUSE_SECONDS = 5


def serve(node: str, kubelet_folder: str, say: Callable[[str], object]) -> None:
    """It leaves claims and slices as they are. The kubelet removes the slices if no driver follows."""
    stopping = Alarm()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    log, cluster, broker = Log(say), Cluster(node), Broker()
    registry, own = (
        Path(kubernetes.registry_folder(kubelet_folder)),
        Path(kubernetes.plugin_folder(kubelet_folder)),
    )
    if not registry.is_dir():
        raise Error(f"there is no folder {registry}. Start the kubelet, or give its root with --kubelet-dir")
    _take(own)
    cdi_folders = Path(kubernetes.STATIC_CDI_FOLDER), Path(kubernetes.CDI_FOLDER)
    preparer = Preparer(cluster, broker, Specs(cdi_folders[-1], own, broker.folder), cdi_folders, log)
    publisher, plugin = Publisher(cluster, broker, log), Plugin(registry, preparer, log)

    def repeat(task: str, step: Callable[[], None], pause_seconds: float = _PAUSE_SECONDS) -> None:
        while not stopping.is_set():
            with log.attempt(task):
                step()
            stopping.wait(pause_seconds)

    plugin.listen()
    say(f"serving node {node}, with the broker in {broker.folder}")
    # A thread for each, so that a silent API server or broker holds up only what needs it.
    for loop in (
        ("publish the GPUs", publisher.publish),
        ("watch the ResourceSlices", publisher.watch),
        ("compare claims with the broker", preparer.restore),
        ("look for claims that have gone", preparer.sweep, _SWEEP_PAUSE_SECONDS),
    ):
        threading.Thread(target=repeat, args=loop, daemon=True).start()
    repeat("listen for the kubelet", plugin.listen)
    plugin.stop()
    say("stopped. Running pods keep their limits")


def _take(folder: Path) -> None:
    """Until this process ends."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error(f"another driver is using {folder}. A node needs only one") from None

"""Ends what a machine's lock file does not name: queues, and brokers still starting or in another folder."""

import contextlib
import itertools
import os
import time

_GRACE_SECONDS = 5.0
_BROKER_WORDS = {("gpuquota", "serve"), ("-m", "gpuquota.broker")}
_QUEUE_NAMES = ("gpuquota-guard", "gpuquota-runner", "gpuquota-keeper")


def end_stray_brokers(cards_path: str) -> None:
    """Only a process whose environment names these cards is signalled."""
    import psutil  # slow to import, and needed only at the end

    for process in psutil.process_iter(["cmdline"]):
        words = map(os.path.basename, process.info["cmdline"] or [])
        if _BROKER_WORDS.isdisjoint(itertools.pairwise(words)):
            continue
        with contextlib.suppress(psutil.Error):
            if process.environ().get("GPUQUOTA_SIM") != cards_path:
                continue
            process.terminate()
            process.resume()
            deadline = time.monotonic() + _GRACE_SECONDS
            # Its parent is gone, and in a container nobody may ever reap it.
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    process.kill()
                    break
                time.sleep(0.005)


def end_queues(cards_path: str) -> None:
    """The runners on these cards, and their keepers, which pass the signal on to the jobs."""
    import psutil

    for _ in range(2):  # one may have just forked or started another
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error):
                if (
                    process.info["name"] in _QUEUE_NAMES
                    and process.environ().get("GPUQUOTA_SIM") == cards_path
                ):
                    process.terminate()

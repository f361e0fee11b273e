"""Makes claims jobs and ends them, and keeps the broker, the CDI files and the API server in agreement.

A CDI file is written after the broker has granted its claim, and removed after the broker has let go. So a
claim with a file may be in use, and one without is not. Each has its own lock, and waits for no other.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuquota.clients.kubernetes import allocation, nvidia
from gpuquota.clients.kubernetes.broker import Broker
from gpuquota.clients.kubernetes.cluster import Cluster, Json
from gpuquota.clients.kubernetes.log import Log
from gpuquota.clients.kubernetes.specs import Specs
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error
from gpuquota.quota.sizes import format_bytes

_SWEEP_SECONDS = 60


class Preparer:
    def __init__(
        self, cluster: Cluster, broker: Broker, specs: Specs, cdi_folders: Sequence[Path], log: Log
    ) -> None:
        self._cluster, self._broker, self._specs, self._log = cluster, broker, specs, log
        self._cdi_folders = cdi_folders
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._finding_lock = threading.Lock()
        self._ending: set[str] = set()  # likely to go soon, so every sweep looks at them
        self._sweep_at = 0.0

    def prepare(self, namespace: str, name: str, uid: str) -> list[allocation.Device]:
        with self._lock(uid):
            if (found := self._find(namespace, name, uid)) is None:
                raise Error("the claim has been deleted, or replaced by another of its name")
            claim, devices = allocation.read(found, self._cluster.node)
            nvidia.check(claim.limits, self._cdi_folders)
            try:
                prepared = self._specs.claim(uid)
            except Error:  # damaged, and about to be written anew
                prepared = claim
            # A claim outlives its pod, and may have been given other GPUs since. Pods may also share one.
            is_in_use = claim.has_terms_of(prepared)
            if not is_in_use:
                self._specs.remove(uid)
            self._ending.discard(uid)
            job_id = self._hold(claim, is_in_use)
        sizes = ", ".join(f"{format_bytes(size)} of {uuid}" for uuid, size in claim.limits.items())
        self._log.say(f"prepared {namespace}/{name} as job {job_id}: {sizes}")
        return devices

    def unprepare(self, namespace: str, name: str, uid: str) -> None:
        """What cannot be released now is left to the sweep, so that no pod is kept from ending."""
        with self._lock(uid), contextlib.suppress(Error):
            self._ending.add(uid)
            found = self._find(namespace, name, uid)
            # The kubelet of 1.34 may unprepare a shared claim while other pods still have it.
            if found is None or allocation.is_one_pods(found):
                self._release(uid)
        self._log.say(f"unprepared {namespace}/{name}")

    def restore(self) -> None:
        """Tells the broker what it has lost. It needs no API server."""
        for uid in self._specs.uids() - self._broker.claims().keys():
            if not (lock := self._lock(uid)).acquire(blocking=False):
                continue
            try:
                with self._log.attempt(f"tell the broker of claim {uid}"):
                    if (claim := self._specs.claim(uid)) and uid not in self._broker.claims():
                        self._broker.claim(replace(claim, is_in_use=True))
                        self._log.say(f"restored {claim.namespace}/{claim.name}, which the broker had lost")
            finally:
                lock.release()

    def sweep(self) -> None:
        """Ends the claims that no pod here has any more. It looks at all of them only now and again."""
        is_whole = time.monotonic() >= self._sweep_at
        if not (is_whole or self._ending):
            return
        try:
            known = self._broker.claims()
        except BrokerUnavailable:  # `restore` tells of it
            return
        for uid in self._specs.uids() - known.keys():
            with contextlib.suppress(Error):  # and of this
                if claim := self._specs.claim(uid):
                    known[uid] = messages.ClaimStatus(uid, claim.namespace, claim.name, has_processes=False)
        self._ending.intersection_update(known)
        for status in known.values():
            if is_whole or status.uid in self._ending:
                with self._log.attempt(f"check the claim {status.namespace}/{status.name}"):
                    self._check(status)
        if is_whole:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            self._specs.remove_old_copies()

    def _check(self, status: messages.ClaimStatus) -> None:
        with self._lock(uid := status.uid):
            found = self._find(status.namespace, status.name, uid)
            if found and allocation.is_reserved(found, self._cluster.node):
                claim, pod = self._specs.claim(uid), allocation.pod_of(found)
                if claim and claim.pod != pod:  # the first of those that share it has gone
                    self._hold(replace(claim, pod=pod), is_in_use=True)
            elif status.has_processes:  # a pod that is deleted by force runs on for its grace period
                self._ending.add(uid)
            else:
                self._release(uid)
                self._log.say(f"released {status.namespace}/{status.name}, which no pod here has any more")

    def _find(self, namespace: str, name: str, uid: str) -> Json | None:
        found = self._cluster.claim(namespace, name)
        return found if found and found["metadata"]["uid"] == uid else None

    def _hold(self, claim: messages.Claim, is_in_use: bool) -> str:
        reserved = self._broker.claim(replace(claim, is_in_use=is_in_use))
        self._specs.write(claim, reserved)
        return reserved.job.id

    def _release(self, uid: str) -> None:
        self._broker.unclaim(uid)
        self._specs.remove(uid)
        self._ending.discard(uid)

    def _lock(self, uid: str) -> threading.Lock:
        with self._finding_lock:
            return self._locks.setdefault(uid, threading.Lock())

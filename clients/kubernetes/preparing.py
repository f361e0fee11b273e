"""Makes claims jobs and ends them, and keeps the broker, the CDI files and the API server in agreement.

A CDI file is written after the broker has granted its claim, and removed before the broker is told to let go.
So a claim with a file may be in use, and one without is not. Each has its own lock, and waits for no other.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuquota.clients.kubernetes import allocation, nvidia
from gpuquota.clients.kubernetes.broker import Broker
from gpuquota.clients.kubernetes.cluster import Cluster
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
        self._unreleased: set[str] = set()  # unprepared while the broker was away. A sweep finds them too
        self._sweep_at = 0.0

    def prepare(self, namespace: str, name: str, uid: str) -> list[allocation.Device]:
        with self._lock(uid):
            found = self._cluster.claim(namespace, name)
            if found is None or found["metadata"]["uid"] != uid:
                raise Error("the claim has been deleted, or replaced by another of its name")
            claim, devices = allocation.read(found, self._cluster.node)
            nvidia.check(claim.limits, self._cdi_folders)
            try:
                prepared = self._specs.claim(uid)
            except Error:  # damaged, and about to be written anew
                prepared = claim
            # A claim outlives its pod, and may have been given other GPUs since. Pods may also share one.
            if prepared and (prepared.limits, prepared.options) == (claim.limits, claim.options):
                claim = msgspec.structs.replace(prepared, is_in_use=True)
            else:
                self._specs.remove(uid)
            self._unreleased.discard(uid)
            reserved = self._broker.claim(claim)
            self._specs.write(msgspec.structs.replace(claim, is_in_use=False), reserved)
        sizes = ", ".join(f"{format_bytes(size)} of {uuid}" for uuid, size in claim.limits.items())
        self._log.say(f"prepared {namespace}/{name} as job {reserved.job.id}: {sizes}")
        return devices

    def unprepare(self, namespace: str, name: str, uid: str) -> None:
        with self._lock(uid):
            self._release(uid)
        self._log.say(f"unprepared {namespace}/{name}")

    def restore(self) -> None:
        """Tells the broker what it has missed or lost. It needs no API server."""
        for uid in (self._specs.uids() - self._broker.claims().keys()) | self._unreleased:
            if not (lock := self._lock(uid)).acquire(blocking=False):
                continue
            try:
                with self._log.attempt(f"tell the broker of claim {uid}"):
                    if uid in self._unreleased:
                        self._release(uid)
                    elif (claim := self._specs.claim(uid)) and uid not in self._broker.claims():
                        self._broker.claim(msgspec.structs.replace(claim, is_in_use=True))
                        self._log.say(f"restored {claim.namespace}/{claim.name}, which the broker had lost")
            finally:
                lock.release()

    def sweep(self) -> None:
        """Now and again, ends the claims that went without the kubelet saying so."""
        if time.monotonic() < self._sweep_at:
            return
        known, is_whole = {}, False
        with contextlib.suppress(BrokerUnavailable):  # `restore` tells of it
            known, is_whole = self._broker.claims(), True
        for uid in self._specs.uids() - known.keys():
            with contextlib.suppress(Error):  # and of this
                if prepared := self._specs.claim(uid):
                    known[uid] = messages.ClaimStatus(uid, prepared.namespace, prepared.name)
        failure = None
        for claim in known.values():
            try:
                self._release_if_gone(claim)
            except (Error, OSError) as error:
                failure = failure or error
        if failure:
            raise failure
        if is_whole:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
        self._remove_unused_copies()

    def _release_if_gone(self, claim: messages.ClaimStatus) -> None:
        # First without the lock, which a silent API server would keep from the others.
        if self._is_gone(claim):
            with self._lock(claim.uid):
                if self._is_gone(claim):
                    self._release(claim.uid)
                    self._log.say(f"released {claim.namespace}/{claim.name}, which no pod here has any more")

    def _is_gone(self, claim: messages.ClaimStatus) -> bool:
        found = self._cluster.claim(claim.namespace, claim.name)
        is_same = found is not None and found["metadata"]["uid"] == claim.uid
        return not (found and is_same and allocation.is_reserved(found, self._cluster.node))

    def _release(self, uid: str) -> None:
        """A broker that is away keeps no pod from ending."""
        self._specs.remove(uid)
        self._unreleased.add(uid)
        self._remove_unused_copies()
        with contextlib.suppress(BrokerUnavailable):
            self._broker.unclaim(uid)
            self._unreleased.discard(uid)

    def _remove_unused_copies(self) -> None:
        with self._log.attempt("remove unused copies of the shim"):
            self._specs.remove_unused_copies()

    def _lock(self, uid: str) -> threading.Lock:
        with self._finding_lock:
            return self._locks.setdefault(uid, threading.Lock())

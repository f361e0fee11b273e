"""Runs a framework's workloads in one process, since starting it is slow, and records each as it ends."""

import time
from pathlib import Path
from typing import Any

from real import findings
from real.workloads import BLOCK_BYTES
from support import SUCCESS, GiB
from support.box import Box
from support.puppet import Puppet, PuppetError

FILE = "frameworks.json"
# The first of each is the plainest use, so where that one hangs the others are not tried.
WORKLOADS = {
    "torch": ["copies", "training", "graphs", "triton_kernel", "compiled", "collective"],
    "cupy": ["cupy_arithmetic"],
    "jax": ["jax_arithmetic"],
}
SETTLING_SECONDS = 10
NOT_INITIALIZED, NO_CONTEXT = 3, 201

Found = dict[str, Any]


def start(box: Box, **variables: object) -> Puppet:
    puppet = box.puppet(context=False, **variables)
    puppet.execute("sys.path.insert(0, folder); from workloads import *", folder=str(Path(__file__).parent))
    return puppet


def outcome(puppet: Puppet, name: str, argument: object, patience_seconds: float) -> Found:
    began = time.monotonic()
    puppet.send(name, argument)
    if not puppet.answered(patience_seconds):
        return {"timed_out": patience_seconds, "stderr": puppet.stderr[-4000:]}
    try:
        return {"value": puppet.receive(), "seconds": round(time.monotonic() - began, 1)}
    except PuppetError as error:
        return {"error": str(error)[-4000:]}


def is_sound(puppet: Puppet) -> bool:
    """Some errors end the process, or ruin its context for every later call."""
    try:
        answer = outcome(puppet, "call", "cuCtxSynchronize", SETTLING_SECONDS)
    except OSError:
        return False
    return answer.get("value") in (SUCCESS, NOT_INITIALIZED, NO_CONTEXT)


class Run:
    """One framework under one allocator, or "uncapped". `found` is its entry in frameworks.json."""

    def __init__(self, box: Box, framework: str, allocator: str, card: str) -> None:
        self._box, self._framework, self._key = box, framework, f"{framework}/{allocator}"
        self._variables: dict[str, Any] = {}
        self._puppet: Puppet | None = None
        self.found: Found = {"card": card, "results": {}}
        if allocator != "uncapped":
            self.found["limit_bytes"] = min(6 * GiB, box.card_bytes // 2)
            self._variables = {"limit": self.found["limit_bytes"], "allocator": allocator}

    def work(self, patience_seconds: dict[str, float]) -> bool:
        """Runs these workloads in order. Returns False if the first one hangs, now or in an earlier run."""
        for position, (name, seconds) in enumerate(patience_seconds.items()):
            result = self._attempt(name, "cuda", seconds)
            self.note(results=self.found["results"] | {name: result})
            if "timed_out" in result or ("error" in result and not is_sound(self._living_puppet())):
                self.end()
            if position == 0 and ("timed_out" in result or "not_run" in result):
                return False
        return True

    def fill(self, patience_seconds: float) -> None:
        """Compares what is charged with what the card holds, and again once the framework is refused."""
        box, puppet = self._box, self._living_puppet()
        if box.status()["jobs"]:  # a process that was started after a hang has not used the card yet
            # What a library took by a path that is not hooked is charged only once it has been measured.
            self.note(uncharged_bytes_at_first=self._uncharged_bytes())
            self.note(uncharged_bytes=self._settled_uncharged_bytes(), status=box.status()["jobs"])
        most = self.found["limit_bytes"] // BLOCK_BYTES + 1
        self.note(refused=self._attempt(f"fill_{self._framework}", most, patience_seconds))
        self.note(stderr=puppet.stderr[-4000:])
        if "value" in self.found["refused"]:
            self.note(uncharged_bytes_when_full=self._settled_uncharged_bytes())
            self.note(
                card_bytes_when_full=self._job_bytes_on_the_card(),
                pooled_bytes_when_full=self._ledger_bytes("pooled_bytes"),
            )

    def note(self, **found: object) -> None:
        self.found |= found
        findings.record(FILE, self._key, self.found)

    def end(self) -> None:
        if self._puppet:
            self._puppet.kill()
            self._puppet.process.end()  # a compiler's workers too
            self._puppet = None

    def _attempt(self, name: str, argument: object, patience_seconds: float) -> Found:
        hung = findings.recall(FILE).get("timed_out", {})
        if name in hung:
            return {"not_run": f"it timed out in {hung[name]}"}
        result = outcome(self._living_puppet(), name, argument, patience_seconds)
        if "timed_out" in result:
            findings.record(FILE, "timed_out", hung | {name: self._key})
        return result

    def _living_puppet(self) -> Puppet:
        self._puppet = self._puppet or start(self._box, **self._variables)
        return self._puppet

    def _ledger_bytes(self, field: str) -> int:
        return sum(gpu[field] for job in self._box.status()["jobs"] for gpu in job["gpus"])

    def _job_bytes_on_the_card(self) -> int:
        """Less the context of the broker's holder, which is there if the job has a slab."""
        holder_bytes = self._box.context_bytes if self._ledger_bytes("pooled_bytes") else 0
        return self._box.used_bytes() - holder_bytes

    def _uncharged_bytes(self) -> int:
        return self._job_bytes_on_the_card() - self._ledger_bytes("used_bytes")

    def _settled_uncharged_bytes(self) -> int:
        deadline = time.monotonic() + SETTLING_SECONDS
        while (gap := self._uncharged_bytes()) > slack_bytes(self._box) and time.monotonic() < deadline:
            time.sleep(0.1)
        return gap


def slack_bytes(box: Box) -> int:
    """For the job's context and the holder's."""
    return 2 * box.slack_bytes

"""The pool self-test's true verdict. It is found once, and every other test's broker is given a pass."""

import time
from pathlib import Path
from typing import Any

import msgspec

from gpuquota.broker.pools.orders import Verdict
from real import findings
from support import GiB, wait_until
from support.box import Box
from support.real_machine import describe_card

PATIENCE_SECONDS = 70  # the broker gives the test a minute


def find_verdict(box: Box) -> dict[str, Any]:
    """Has a broker test the card, as a user's would, and records what it says."""
    (stored,) = Path(box.machine.env["GPUQUOTA_STATE_DIR"]).glob(f"*{box.machine.uuid(0)}*")
    stored.unlink()
    began = time.monotonic()
    broker = box.serve()
    box.puppet(limit=2 * GiB, allocator="pool", context=False).send("try_open")

    def tested() -> dict[str, Any] | None:
        gpu = box.status()["gpus"][0]
        return gpu if gpu["self_test"] in ("passed", "failed") else None

    gpu = wait_until(tested, "the self-test has ended", PATIENCE_SECONDS)
    found = {
        "card": describe_card(),
        "outcome": gpu["self_test"],
        "detail": gpu["self_test_detail"],
        "seconds": round(time.monotonic() - began, 1),
        "stored": msgspec.to_builtins(box.machine.verdicts.load(box.machine.uuid(0))),
        "brokers_log": broker.stderr_text[-2000:],
    }
    findings.record("probes.json", "self_test", found)
    return found


def known_pass() -> Verdict | None:
    found = findings.recall("probes.json").get("self_test")
    if found and found["card"] == describe_card() and found["outcome"] == "passed":
        return msgspec.convert(found["stored"], Verdict | None)
    return None

"""The self-test of parking. Limits hold without it, so nothing here is a failed check."""

import contextlib
import os

from gpuquota.cli.checks import crossing
from gpuquota.cli.checks.finding import Finding, probe
from gpuquota.clients.environment import PARK_AFTER
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import GpuStatus, Status
from gpuquota.quota.text import printable

CHECK = "parking"


def start_self_test(gpu: GpuStatus) -> None:
    """The broker runs it for the first job on a card that may be parked."""
    if gpu.parking == "untested" and not crossing.no_room(CHECK, gpu):
        with contextlib.suppress(Error):  # the check of the limit has told of such a fault
            probe(crossing.variables(gpu) | {PARK_AFTER: "1h"}, allocate=True)


def finding(gpu: GpuStatus, status: Status, has_calls: bool) -> Finding:
    about = f"GPU {gpu.index} (experimental)"
    if not has_calls:
        detail = f"{about}: this driver has no checkpoint calls, so no job is parked"
        if os.environ.get(PARK_AFTER) or any(job.park_after_seconds is not None for job in status.jobs):
            return Finding(CHECK, "warning", detail, "Upgrade the driver to R570 or later.")
        return Finding(CHECK, "skipped", detail)
    if gpu.parking == "passed":
        return Finding(CHECK, "ok", f"{about}: the self-test passed")
    if gpu.parking == "failed":
        cure = "Limits hold. To test it again, see: gpuquota serve --check"
        return Finding(CHECK, "warning", f"{about}: parking is off: {gpu.parking_detail}", cure)
    if gpu.parking not in ("untested", "running"):  # a later broker's word
        return Finding(CHECK, "skipped", f"{about}: {printable(gpu.parking)}")
    cause = "the card is not served" if gpu.problem else gpu.parking_detail
    return Finding(CHECK, "skipped", f"{about}: {cause or 'the self-test has no verdict yet'}")

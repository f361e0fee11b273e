"""Shows your quotas and what counts against them, your jobs, and the options that the config gives them.

Jobs count with what they were promised or have borrowed. So do your shared buffers, and your processes
that have no limit.
"""

import argparse
import sys
from collections.abc import Iterator

from gpuquota.cli.output import plain, print_json, say
from gpuquota.cli.views import unknown
from gpuquota.cli.views.report import Row, table
from gpuquota.cli.views.table import Style
from gpuquota.clients.api.client import Client
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.messages import STATUS_SCHEMA, QuotaStatus, Status, UserStatus
from gpuquota.quota.sizes import format_bytes
from gpuquota.quota.text import printable

EXAMPLES = """\
  gpuquota quota
  gpuquota quota --json | jq '.quotas[0].used_bytes'
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it for programs, with sizes in bytes")


def main(options: argparse.Namespace) -> int:
    client = Client()
    try:
        user, knows_quotas = client.quota(), True
    except InvalidValue:  # how an earlier release refuses a request that it does not know
        say("warning: this broker is too old to tell your quotas, so only your use is shown")
        user, knows_quotas = _from_status(client.status()), False
    if options.json:
        print_json({"schema": STATUS_SCHEMA, **user, "quotas_known": knows_quotas})
    else:
        print("\n".join(_render(user, "none" if knows_quotas else "?", Style.of(sys.stdout))))
    return 0


def _from_status(status: Status) -> UserStatus:
    import psutil

    name = printable(psutil.Process().username())
    jobs = [job for job in status.jobs if job.user == name]
    admitted = [job for job in jobs if job.state != "waiting"]
    parts = (
        sum(max(share.request_bytes, share.used_bytes) for job in admitted for share in job.gpus),
        sum(buffer.size_bytes for buffer in status.buffers if buffer.user == name),
        sum(process.used_bytes or 0 for process in status.unmanaged if process.user == name),
    )
    own = QuotaStatus("user", name, None, sum(parts), *parts)
    return UserStatus(name, [own], len(admitted), len(jobs) - len(admitted), None, {})


def _render(user: UserStatus, no_quota: str, style: Style) -> Iterator[str]:
    rows = [_row(quota, no_quota) for quota in user.quotas]
    titles = ("OF", "QUOTA", "USED", "LEFT", "JOBS", "SHARED", "UNMANAGED")
    yield from table(titles, "<>>>>>>", rows, style)
    yield ""
    yield f"Your jobs: {user.running_jobs} running, {user.waiting_jobs} waiting."
    if user.defaults:
        yield plain(
            "Their defaults: " + ", ".join(f"{key} {text}" for key, text in user.defaults.items()) + "."
        )
    if user.high_until:
        yield plain(f"Your high priority counts against other users until the end of {user.high_until}.")


def _row(quota: QuotaStatus, no_quota: str) -> Row:
    size, left, notes = no_quota, "-", []
    if quota.quota_bytes is not None:
        left_bytes = quota.quota_bytes - quota.used_bytes
        size, left = format_bytes(quota.quota_bytes), format_bytes(max(0, left_bytes))
        if left_bytes < 0:
            notes.append(f"over by {format_bytes(-left_bytes)}: new jobs wait until some is freed")
    parts = map(format_bytes, (quota.granted_bytes, quota.shared_bytes, quota.unmanaged_bytes))
    cells = (f"{quota.kind} {quota.name}", size, format_bytes(quota.used_bytes), left, *parts)
    return Row(cells, notes + unknown.fields(quota), "yellow")

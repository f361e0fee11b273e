"""A new job's sizes: what `auto` has learned of each user's commands, and requests that nobody typed."""

import hashlib

from gpuquota.quota.messages import JobRecord
from gpuquota.quota.options import Options
from gpuquota.quota.rules.state import entries, room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job
from gpuquota.quota.rules.state.tuning import KEPT_COMMANDS, KEPT_RUNS, SMALLEST_MAX_REQUEST_BYTES
from gpuquota.quota.sizes import Size, advised_limit_bytes


def learn(ledger: Ledger, record: JobRecord) -> None:
    peak_bytes = max((share.peak_bytes for share in record.gpus), default=0)
    if not record.command:
        return
    needs = entries.user_of(ledger, record.uid, record.user).needs
    earlier = needs.pop(key := _key(record.command), ())
    if record.denials and record.exit_status != 0:
        return  # nobody knows how much more it would have taken, so the next run is measured again
    # A run that was cut short shows only the least that a whole one needs.
    is_whole = not (record.exit_status or record.stopped_by)
    if peak_bytes and (is_whole or peak_bytes > max(earlier, default=peak_bytes)):
        earlier = (*earlier, peak_bytes)[-KEPT_RUNS:]
    if earlier:
        needs[key] = earlier
    if len(needs) > KEPT_COMMANDS:
        del needs[next(iter(needs))]


def sized(ledger: Ledger, job: Job) -> Options:
    options, cards = job.options, ledger.cards.values()
    if options.limit.is_auto:
        options = _learned(ledger, job)
    # One from the config, or from a parent (see `tree.leave_parent`), must not stop a job with a lower limit.
    untyped = options.job_request, ledger.config.defaults_of(job.user.name).request
    if options.request in untyped and room.request_is_above_limit(options, cards):
        options = options.replace(request=None)
    return options


def most_bytes(job: Job, capacities: list[int], count: int) -> int:
    """The largest request that it could ever have on each of `count` of those cards."""
    return min([sorted(capacities)[-count], *(quota.size_bytes // count for quota in job.quotas)])


def _key(command: str) -> str:
    """Arguments may be secret, and a fault's report has the ledger in it."""
    return hashlib.sha256(command.encode()).hexdigest()[:16]


def _learned(ledger: Ledger, job: Job) -> Options:
    options, peaks = job.options, job.user.needs.get(_key(job.command))
    capacities = [room.ever_on_card(job, card) for card in ledger.cards.values()] or [0]
    room_bytes = most_bytes(job, capacities, min(len(capacities), options.gpus or len(options.device) or 1))
    if not peaks or max(peaks) > room_bytes:
        borrowing = Options(request=Size(SMALLEST_MAX_REQUEST_BYTES), on_limit="wait")
        return borrowing | options.replace(limit=Options().limit)
    options = options.replace(limit=Size(min(advised_limit_bytes(max(peaks)), room_bytes)))
    is_below = room.request_is_above_limit(options, ledger.cards.values())
    return options.replace(limit=options.request) if is_below else options

"""Processes on a card whose memory no shim reports: whose each is, and how much it has.

One in a job's tree is *uncapped*. Nothing can refuse its calls, but it is a member, and its job is charged
NVML's figure. Any other is unmanaged. Neither pays again for what it has from the Python API.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from gpuquota.quota.bounds import MAX_MEMBERS_PER_USER
from gpuquota.quota.rules.inputs import Process, Seen
from gpuquota.quota.rules.jobs import joining, members
from gpuquota.quota.rules.memory import buffers, credit
from gpuquota.quota.rules.state import entries, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Job, Member, Unmanaged
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import MAX_NAME_CHARS, printable
from gpuquota.quota.tree import mark_of


@dataclass(slots=True)
class Outsider:
    seen: Seen
    job: Job | None
    own_bytes: int | None  # most likely
    least_bytes: int = 0
    is_exact: bool = False  # NVML's figure is all its own, or another's that it has imported


def find(ledger: Ledger, card: Card, listed: dict[int, Seen], unexplained_bytes: int) -> list[Outsider]:
    ours = {r.process.pid for r in card.remains if (s := listed.get(r.process.pid)) and s.may_be(r.process)}
    with_buffers = {member.process.pid for buffer in card.buffers for member, _ in buffer.uses}
    accounts: defaultdict[int, list[Account]] = defaultdict(list)
    for account in (account for share in card.shares for account in share.active):
        if account.member.role == "cuda":
            ours.add(account.member.process.pid)
        elif account.member.role == "buffers":
            with_buffers.add(account.member.process.pid)
            accounts[account.member.process.pid].append(account)

    # NVML may list a process for a while after it has been parked.
    ours |= {member.process.pid for job in ledger.tended for member in job.members if member.is_away}

    found = []
    for seen in (seen for pid, seen in listed.items() if pid not in ours):
        job = _job_of(ledger, card, seen)
        outsider = Outsider(seen, job, seen.used_bytes)
        # A process that cannot be seen from here may be a member under its pid in another namespace.
        if seen.started is not None and seen.used_bytes is not None:
            outsider.least_bytes, outsider.is_exact = seen.used_bytes, seen.pid not in with_buffers
        elif job:
            outsider.own_bytes = outsider.least_bytes = min(card.likely_context_bytes, unexplained_bytes)
        found.append(outsider)
    spare_bytes = unexplained_bytes - sum(each.least_bytes for each in found if each.is_exact)
    clients = [
        (each, _without_buffers(ledger, card, each, accounts[each.seen.pid], spare_bytes))
        for each in found
        if each.seen.pid in with_buffers
    ]
    spare_bytes -= sum(each.least_bytes for each, _ in clients)
    # NVML may or may not add imports to a figure. It has, if the card has no room for them twice.
    for each, imports in sorted(clients, key=lambda client: client[0].job is not None):
        if each.own_bytes:
            for size_bytes in sorted(imports, reverse=True):
                if each.own_bytes > each.least_bytes + spare_bytes and each.own_bytes >= size_bytes:
                    each.own_bytes -= size_bytes
            spare_bytes -= each.own_bytes - each.least_bytes
    return found


def _without_buffers(
    ledger: Ledger, card: Card, outsider: Outsider, accounts: list[Account], spare_bytes: int
) -> list[int]:
    """Takes off what the API has made in this process. Returns the sizes of what it has imported."""
    seen = outsider.seen
    if seen.used_bytes is None:
        if any(account.contexts for account in accounts) and (outsider.job or spare_bytes <= 0):
            outsider.own_bytes = outsider.least_bytes = 0
        return []
    imports = [account.reading.pooled for account in accounts]
    imports += buffers.mapped_sizes(ledger, Process(seen.pid, seen.started or 0), card).values()
    made_bytes = sum(each.reading.used - each.reading.pooled + each.fixed_bytes for each in accounts)
    outsider.own_bytes = max(0, seen.used_bytes - made_bytes)
    outsider.least_bytes = max(0, outsider.own_bytes - sum(imports))
    return imports


def _job_of(ledger: Ledger, card: Card, seen: Seen) -> Job | None:
    if seen.started is None:
        return None
    process = Process(seen.pid, seen.started)
    roles = [who for who in ledger.watched.get(process, ()) if isinstance(who, Member)]
    if member := next((member for member in roles if member.role == "uncapped"), None):
        job: Job | None = member.job
    elif member := next((member for member in roles if member.role == "cuda"), None):
        # It has no context that its shim knows of. One sample could be from before its last one ended.
        job = member.job if seen.pid in card.unmanaged else None
    else:
        job = joining.pod_of(ledger, seen.claim_user) or _by_lineage(ledger, seen)
    if job is None or _is_client(job, process, roles):
        return None
    # A job that waits must not get past the queue in this way.
    is_closed = job.waiters or job.user.member_count >= MAX_MEMBERS_PER_USER
    return None if is_closed and not _is_charged(ledger, process, card) else job


def _is_client(job: Job, process: Process, roles: list[Member]) -> bool:
    """After a lost store, a process of the Python API passes for its job's root until it is back."""
    is_owner = job.owner is not None and job.owner.process == process
    return is_owner or any(member.job is job and member.role == "buffers" for member in roles)


def _is_charged(ledger: Ledger, process: Process, card: Card) -> bool:
    return bool(members.accounts_of(ledger, process, card, "uncapped"))


def _by_lineage(ledger: Ledger, seen: Seen) -> Job | None:
    """The nearest forebear decides. Any process could wear a job's mark, so that counts for its user's."""
    user = ledger.users.get(-1 if seen.uid is None else seen.uid)
    for process, marks in seen.lineage:
        for who in ledger.watched.get(process, ()):
            if isinstance(who, Member) and who.role in ("cuda", "uncapped"):
                return who.job
            if isinstance(who, Job) and who.root == process:
                return who
        for mark in marks:
            for job in user.jobs if user else ():
                if not job.branch and mark_of(job.token) == mark:
                    return job
    return None


def without_imports(card: Card, found: list[Outsider], unexplained_bytes: int, quiet: bool) -> None:
    """What an uncapped process has opened of its own job's memory, NVML may show in both places."""
    if quiet:
        card.twice_bytes = max(0, sum(each.least_bytes for each in found) - unexplained_bytes)
    twice_bytes = card.twice_bytes
    for each in found:
        if each.job and each.is_exact and (share := each.job.shares.get(card.uuid)):
            others = (account for account in share.active if account.member.process.pid != each.seen.pid)
            shared_bytes = sum(
                account.overhead_bytes if account.member.role == "uncapped" else account.reading.used
                for account in others
            )
            imported_bytes = min(twice_bytes, shared_bytes, each.least_bytes)
            each.own_bytes = each.least_bytes = each.least_bytes - imported_bytes
            twice_bytes -= imported_bytes


def charged_bytes(card: Card) -> int:
    return sum(account.overhead_bytes for account in _uncapped(card))


def _uncapped(card: Card) -> list[Account]:
    return [account for share in card.shares for account in share.active if account.member.role == "uncapped"]


def charge(ledger: Ledger, card: Card, found: list[Outsider]) -> None:
    before, present = _uncapped(card), set()
    for each in found:
        if each.job and each.own_bytes:
            present.add(_charge(ledger, card, each.job, each.seen, each.own_bytes))
    for account in before:
        if account not in present:
            members.dismiss(ledger, account)


def _charge(ledger: Ledger, card: Card, job: Job, seen: Seen, size_bytes: int) -> Account:
    member = joining.member_of(ledger, job, Process(seen.pid, seen.started or 0), "uncapped")
    is_new = not member.accounts
    share = entries.share_of(ledger, job, card)
    account = members.account_of(member, share)
    figures = min(size_bytes, card.usable_bytes), seen.used_bytes is None
    if (account.overhead_bytes, account.estimated) != figures:
        account.contexts, (account.overhead_bytes, account.estimated) = 1, figures
        members.adopt(ledger, account)
        ledger.update(account)
        if is_new:
            _announce(ledger, account, seen)
        if share.frozen or share.charged_bytes > share.promised_bytes:
            credit.collect(ledger, share)
    return account


def _announce(ledger: Ledger, account: Account, seen: Seen) -> None:
    job, card = account.member.job, account.share.card
    program = printable("".join(seen.command[:1]).split(" ")[0].rpartition("/")[2], MAX_NAME_CHARS)
    held = "memory" if account.estimated else fmt(account.overhead_bytes)
    text = (
        f"process {seen.pid}{f' ({program})' if program else ''} of {wording.named(job)} has taken {held} on "
        f"GPU {card.index} with no limit in force. That counts against the job, but cannot be refused. "
        "Give it the job's environment, and no set-uid or set-gid bit"
    )
    event = ledger.publish("uncapped", job, text, card, account.overhead_bytes)
    event.pid = seen.pid
    ledger.tell_job(job, event)


def note_unmanaged(card: Card, found: list[Outsider]) -> None:
    before, card.unmanaged = card.unmanaged, {}
    for each in found:
        seen = each.seen
        if each.job or (each.own_bytes == 0 and seen.used_bytes != 0):
            continue
        if seen.started is None and (seen.used_bytes or 1) > card.unlisted_bytes:
            continue  # the members explain its memory, so it is one of them
        known = before.get(seen.pid)
        process = known if known and known.seen.started == seen.started else Unmanaged(seen)
        process.seen = seen if each.is_exact else replace(seen, used_bytes=each.own_bytes)
        card.unmanaged[seen.pid] = process

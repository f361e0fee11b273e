"""Which job a process belongs to.

The token in its environment names a job of its own user. It is a *branch* of that job instead, with a
limit of its own, if its limit is another size than the root's or if the scope is `process`.
"""

from gpuquota.quota.bounds import MAX_MEMBERS_PER_USER
from gpuquota.quota.errors import NotPermitted
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Hello, Peer, Process
from gpuquota.quota.rules.jobs import lifecycle
from gpuquota.quota.rules.state import entries
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Member, Role
from gpuquota.quota.rules.state.tuning import SMALLEST_MAX_REQUEST_BYTES
from gpuquota.quota.settings import NO_SPILL, Greeting, Settings, parse_greeting
from gpuquota.quota.sizes import Size, parse_size
from gpuquota.quota.text import message
from gpuquota.quota.tree import default_name

_NO_LIMIT = message(
    "no limit is set, and the config has no default, so this job may borrow the whole GPU.",
    "Set one with, for example: GPUQUOTA_LIMIT=4GiB",
)
_SPILL_IS_THE_JOBS = message(
    "this process's GPUQUOTA_SPILL has no effect: it has joined a job that was started with another.",
    "Set it for the whole job.",
)


def hello(ledger: Ledger, event: Hello) -> None:
    peer, greeting = event.peer, parse_greeting(event.text)
    role: Role = "observer" if event.observer else "buffers" if event.buffers else "cuda"
    job = _find(ledger, peer, greeting, role)
    key = _member_key(job, peer.process, role) if job else None
    user = entries.user_of(ledger, peer.uid, peer.user)
    if key not in ledger.members and user.member_count >= MAX_MEMBERS_PER_USER:
        raise NotPermitted(f"{user.name} has {MAX_MEMBERS_PER_USER} processes in jobs, the most allowed")
    unlimited = not (job or greeting.limit or greeting.job_limit or ledger.config.default_limit)
    job = job or _create(ledger, peer, greeting)

    member = member_of(ledger, job, peer.process, role)
    member.connected, member.wait_seconds = True, greeting.wait_seconds
    allocator = greeting.allocator or ledger.config.allocator_of(peer.user)
    member.allocator = "direct" if allocator == "auto" and not greeting.alone else allocator
    ledger.answers.append(
        do.Welcome(event.ticket, member.key, job.key, job.key, member.wait_seconds, member.allocator)
    )
    if unlimited and role == "cuda":
        ledger.answers.append(do.Notice(member.key, _NO_LIMIT))
    if role == "cuda" and greeting.spill not in (NO_SPILL, job.settings.spill):
        ledger.answers.append(do.Notice(member.key, _SPILL_IS_THE_JOBS))


def member_of(ledger: Ledger, job: Job, process: Process, role: Role) -> Member:
    key = _member_key(job, process, role)
    if key not in ledger.members:
        member = ledger.members[key] = Member(key, job, process, role)
        lifecycle.join(job, member)
        ledger.unsaved[member] = None
        job.user.member_count += 1
        ledger.watch(process, member)
    return ledger.members[key]


def _member_key(job: Job, process: Process, role: Role) -> str:
    return f"{job.key}/{process.pid}.{process.started}/{role}"


def _is_branch(greeting: Greeting) -> bool:
    return not greeting.token or greeting.limit not in (None, greeting.job_limit)


def _branch(greeting: Greeting, root: Process) -> str:
    return f"{root.pid}.{root.started} {greeting.limit}"


def _find(ledger: Ledger, peer: Peer, greeting: Greeting, role: Role) -> Job | None:
    resumed = ledger.jobs.get(greeting.resume)
    if (
        resumed
        and _member_key(resumed, peer.process, role) in ledger.members
        and resumed.user.uid == peer.uid
    ):
        return resumed
    main = ledger.by_token.get((peer.uid, greeting.token, ""))
    if main and role == "buffers":
        return main
    if not (greeting.per_process or _is_branch(greeting)):
        return main
    for root in (peer.process, *(() if greeting.per_process else peer.ancestors)):
        if job := ledger.by_token.get((peer.uid, greeting.token, _branch(greeting, root))):
            return job
    # With `process`, what the whole tree was admitted to serves one process at a time.
    if main and not _is_branch(greeting) and all(member.process == peer.process for member in main.members):
        return main
    return None


def _create(ledger: Ledger, peer: Peer, greeting: Greeting) -> Job:
    # A program that sets its own title has its arguments in its first word.
    command = [word.split(" ")[0] for word in peer.command[:1]] + list(peer.command[1:])
    name = greeting.name or greeting.job_name or default_name(command)
    if limit := greeting.limit or greeting.job_limit or ledger.config.default_limit:
        request = greeting.request
        if request and greeting.token and _is_branch(greeting) and request.is_above(limit):
            request = None  # it came with the parent's larger limit
        settings = Settings(name, limit, request, greeting.spill)
    else:
        request = greeting.request or Size(SMALLEST_MAX_REQUEST_BYTES)
        settings = Settings(name, parse_size("max"), request, greeting.spill)
    job = lifecycle.draft(ledger, peer, greeting.token, settings, " ".join(peer.command))
    root: Process | None
    if greeting.per_process or _is_branch(greeting):
        root, job.branch = peer.process, _branch(greeting, peer.process)
    else:
        root = next((p for p in (peer.process, *peer.ancestors) if p.pid == greeting.job_pid), None)
    lifecycle.enter(ledger, job, root)
    return job

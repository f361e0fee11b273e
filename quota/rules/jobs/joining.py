"""Which job a process belongs to.

The token in its environment names a job of its own user. Where `tree.place_of` gives it a job apart, and no
start-up hook has made it a token for that, it is a *branch*: a job that is known by its root's token and by
a process. One that has come through a claim's folder is in that claim's job, whatever its variables say.
"""

from gpuquota.quota import claims, tree
from gpuquota.quota.bounds import MAX_MEMBERS_PER_USER
from gpuquota.quota.errors import NoSuchJob, NotPermitted
from gpuquota.quota.options import Options
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Hello, Peer, Process
from gpuquota.quota.rules.jobs import lifecycle
from gpuquota.quota.rules.jobs.greeting import Greeting, parse_greeting
from gpuquota.quota.rules.state import entries, parked
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Member, Role
from gpuquota.quota.rules.state.tuning import SMALLEST_MAX_REQUEST_BYTES
from gpuquota.quota.sizes import Size
from gpuquota.quota.text import message
from gpuquota.quota.values import NO_SPILL

NO_LIMIT = message(
    "no limit is set, and the config has no default, so this job may borrow the whole GPU.",
    "Set one with, for example: GPUQUOTA_LIMIT=4GiB",
)
_SPILL_IS_THE_JOBS = message(
    "this process's GPUQUOTA_SPILL has no effect: it has joined a job that was started with another.",
    "Set it for the whole job.",
)
_LIMIT_IS_THE_CLAIMS = message(
    "this process's GPUQUOTA_LIMIT and GPUQUOTA_SCOPE have no effect: a pod's processes share its claim."
)


def hello(ledger: Ledger, event: Hello) -> None:
    peer, greeting = event.peer, parse_greeting(event.text)
    role: Role = "observer" if event.observer else "buffers" if event.buffers else "cuda"
    job = find(ledger, peer, greeting, role)
    if job and job.pod and role == "buffers":
        raise NotPermitted(claims.NOT_FROM_A_POD)
    require_room(ledger, peer, job, role)
    options = options_of(ledger, peer, greeting)
    unlimited = not (job or "limit" in options)
    if job is None:
        job = draft(ledger, peer, greeting, options)
        enter(ledger, job, peer, greeting)

    member = member_of(ledger, job, peer.process, role)
    member.connected, member.wait_seconds, member.gpu_count = True, options.wait, greeting.gpu_count
    member.allocator = "direct" if options.allocator == "auto" and not greeting.alone else options.allocator
    member.standing, quiet_seconds = None, None
    if job.parking and role == "cuda":  # to park an importer would free no slab
        member.allocator, quiet_seconds = "direct", parked.quiet_seconds(job)
    ledger.answers.append(
        do.Welcome(event.ticket, member.key, job.key, job.key, options.wait, member.allocator, quiet_seconds)
    )
    if unlimited and role == "cuda":
        ledger.answers.append(do.Notice(member.key, NO_LIMIT))
    if role == "cuda" and greeting.options.spill not in (NO_SPILL, job.options.spill):
        ledger.answers.append(do.Notice(member.key, _SPILL_IS_THE_JOBS))
    wants_own_job = greeting.place != tree.SHARED or greeting.token != job.token
    if job.pod and role == "cuda" and wants_own_job and "limit" in greeting.options:
        ledger.answers.append(do.Notice(member.key, _LIMIT_IS_THE_CLAIMS))


def pod_of(ledger: Ledger, uid: int | None) -> Job | None:
    """The job of the claim that has this `claims.user_id`, until it is released."""
    user = ledger.users.get(uid) if uid and claims.is_user_id(uid) else None
    return next((job for job in user.jobs if job.owner), None) if user else None


def require_pod(ledger: Ledger, peer: Peer) -> Job:
    if job := pod_of(ledger, peer.uid):
        return job
    raise NoSuchJob("this pod's claim has been released. See the log of the node's gpuquota driver")


def require_room(ledger: Ledger, peer: Peer, job: Job | None, role: Role) -> None:
    key = _member_key(job, peer.process, role) if job else None
    user = entries.user_of(ledger, peer.uid, peer.user)
    if key not in ledger.members and user.member_count >= MAX_MEMBERS_PER_USER:
        raise NotPermitted(f"{user.name} has {MAX_MEMBERS_PER_USER} processes in jobs, the most allowed")


def options_of(ledger: Ledger, peer: Peer, greeting: Greeting) -> Options:
    pod = pod_of(ledger, peer.uid)
    defaults = pod.options if pod else ledger.config.defaults_of(peer.user)
    return defaults | Options(limit=greeting.job_limit) | greeting.options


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


def _branch(greeting: Greeting, root: Process) -> str:
    return f"{root.pid}.{root.started} {greeting.options.texts().get('limit')}"


def find(ledger: Ledger, peer: Peer, greeting: Greeting, role: Role) -> Job | None:
    resumed = ledger.jobs.get(greeting.resume)
    if (
        resumed
        and _member_key(resumed, peer.process, role) in ledger.members
        and resumed.user.uid == peer.uid
    ):
        return resumed
    if claims.is_user_id(peer.uid):
        if greeting.has_many_claims:
            raise NotPermitted(
                "this container has several claims of gpuquota's, and can have only one. "
                "For several GPUs, give one claim a request for each"
            )
        return require_pod(ledger, peer)
    main = ledger.by_token.get((peer.uid, greeting.token, ""))
    if main and role == "buffers":
        return main
    if greeting.place == tree.SHARED:
        return main
    for root in (peer.process, *(() if greeting.options.scope == "process" else peer.ancestors)):
        if job := ledger.by_token.get((peer.uid, greeting.token, _branch(greeting, root))):
            return job
    # With `process`, what the whole tree was admitted to serves one process at a time.
    if (
        main
        and greeting.place == tree.PER_PROCESS
        and all(member.process == peer.process for member in main.members)
    ):
        return main
    return None


def draft(ledger: Ledger, peer: Peer, greeting: Greeting, options: Options) -> Job:
    options = Options(name=greeting.job_name or tree.process_name(peer.command)) | options
    if "limit" not in options:
        options = Options(request=Size(SMALLEST_MAX_REQUEST_BYTES)) | options
    return lifecycle.draft(ledger, peer, greeting.token, options, " ".join(peer.command))


def enter(ledger: Ledger, job: Job, peer: Peer, greeting: Greeting) -> None:
    root: Process | None
    if greeting.place != tree.SHARED:
        root, job.branch = peer.process, _branch(greeting, peer.process)
    else:
        root = next((p for p in (peer.process, *peer.ancestors) if p.pid == greeting.job_pid), None)
    lifecycle.enter(ledger, job, root)

"""Kubernetes claims, each a job that the DRA driver reserves and the processes of a pod join."""

import shlex
from dataclasses import replace

from gpuquota.quota import claims
from gpuquota.quota import messages as say
from gpuquota.quota.errors import DeviceFull, Error, InvalidValue, NotPermitted
from gpuquota.quota.options import Options
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Control, Peer
from gpuquota.quota.rules.jobs import joining, lifecycle, placement
from gpuquota.quota.rules.requests import reserving
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Owner, Waiter
from gpuquota.quota.sizes import MAX_BYTES, Size
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted

# All that a pod may ask. Each is about its own job.
_FROM_A_POD = (say.GetStatus, say.GetUsage, say.GetQuota, say.Why, say.Reclaim, say.Park, say.Wake)


def sender(ledger: Ledger, event: Control) -> Peer:
    """For a request that came through a claim's folder. Raises unless a pod may make it."""
    if not isinstance(event.body, _FROM_A_POD):
        raise NotPermitted(claims.NOT_FROM_A_POD)
    return replace(event.peer, user=joining.require_pod(ledger, event.peer).user.name)


def require_stoppable(job: Job) -> None:
    """A claim with no process can be let go, in case its driver has been removed."""
    if job.pod and job.members:
        raise NotPermitted(
            f"job {job.id} is a pod, which Kubernetes would start again. Delete it with: "
            f"kubectl delete pod --namespace {job.pod.namespace} {shlex.quote(printable(job.pod.pod))}"
        )


def request(ledger: Ledger, event: Control) -> say.ReplyBody | None:
    peer, body = event.peer, event.body
    if not ledger.config.is_admin(peer.uid, peer.user):
        raise NotPermitted("only root and the config's admins may manage the claims of Kubernetes")
    if isinstance(body, say.Claim):
        job = _job_for(ledger, peer, body)
        reserving.await_answer(ledger, job, event.ticket)
        return None
    if isinstance(body, say.Unclaim):
        if old := joining.pod_of(ledger, claims.user_id(claims.parse_uid(body.uid))):
            lifecycle.release(ledger, old, peer.process)
        ledger.actions.append(do.CloseClaimFolder(body.uid))
        return say.Done()
    held = [(job.pod, bool(job.members)) for job in ledger.jobs.values() if job.pod and job.owner]
    return say.Claims([say.ClaimStatus(pod.uid, pod.namespace, pod.name, runs) for pod, runs in held])


def _job_for(ledger: Ledger, peer: Peer, claim: say.Claim) -> Job:
    uid = claims.user_id(claims.parse_uid(claim.uid))
    user = claims.user_name(claims.parse_namespace(claim.namespace))
    options, cards = _options(ledger, claim, user), _cards(ledger, claim)
    if old := joining.pod_of(ledger, uid):
        if claim.has_terms_of(old.pod):
            old.pod = claim
            lifecycle.rename(ledger, old, options.name)
            return old
        lifecycle.release(ledger, old, peer.process)  # the claim has been allocated anew

    job = lifecycle.draft(ledger, replace(peer, uid=uid, user=user, groups=()), claim.uid, options, "")
    if not claim.is_in_use:
        try:
            placement.possible(job, job.options, cards, len(cards))
        except Error:
            lifecycle.forget_claims_user(ledger, job.user)
            raise
    job.pod = claim
    lifecycle.enter(ledger, job)
    lifecycle.own(ledger, job, Owner(None, visible=",".join(claim.limits)), peer.process)
    if claim.is_in_use:
        lifecycle.resume_pod(ledger, job, claim)
    else:
        lifecycle.enqueue(ledger, Waiter(job, cards, len(cards), ledger.now, None, reserves=True))
    return job


def _options(ledger: Ledger, claim: say.Claim, user: str) -> Options:
    sizes = set(claim.limits.values())
    if not (sizes and all(0 < size_bytes <= MAX_BYTES for size_bytes in sizes)):
        raise InvalidValue("a claim needs some memory on each of its GPUs, and at least one GPU")
    terms = Options(
        name=printable(f"{claim.namespace}/{claim.pod}", MAX_NAME_CHARS),
        limit=Size(max(sizes)),
        card_limits=tuple(claim.limits.items()) if len(sizes) > 1 else None,
    )
    return ledger.config.defaults_of(user) | claims.parse_parameters(claim.options) | terms


def _cards(ledger: Ledger, claim: say.Claim) -> list[Card]:
    """A pod that runs already keeps those that are left."""
    cards = [ledger.cards[uuid] for uuid in claim.limits if uuid in ledger.cards]
    if len(cards) < (1 if claim.is_in_use else len(claim.limits)):
        missing = next(uuid for uuid in claim.limits if uuid not in ledger.cards)
        raise DeviceFull(f"the broker does not serve {quoted(missing)}. Check the node with nvidia-smi")
    return cards

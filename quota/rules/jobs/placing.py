"""Which GPUs a process is to see, settled just before its driver starts.

A job with GPUQUOTA_GPUS, or the config's default for it, queues for its cards as `run` does, and keeps them
while any process that asked is alive. In a job that has its cards, by this way or through an owner, a
process stays on them whatever the program has made of CUDA_VISIBLE_DEVICES. Only the config's default, which
nobody asked for, gives way to a choice of other cards.
"""

from collections.abc import Sequence

from gpuquota.quota import tree
from gpuquota.quota.errors import Error
from gpuquota.quota.options import Options
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import admission, joining, lifecycle, placement
from gpuquota.quota.rules.jobs.greeting import Greeting, Sight, parse_greeting, parse_sight
from gpuquota.quota.rules.memory import spill
from gpuquota.quota.rules.state import wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Asking, Card, Job, Member, Waiter
from gpuquota.quota.text import message, quoted

_MONITORS = ("nvidia-smi",)  # they start CUDA only to learn its version, and must work on a full machine


def place(ledger: Ledger, event: on.Place) -> None:
    try:
        _place(ledger, event)
    except Error as error:
        ledger.answers.append(lifecycle.denial(event.ticket, error))


def _place(ledger: Ledger, event: on.Place) -> None:
    peer, greeting, sight = event.peer, parse_greeting(event.text), parse_sight(event.text)
    job = joining.find(ledger, peer, greeting, "cuda")
    joining.require_room(ledger, peer, job, "cuda")
    options = joining.options_of(ledger, peer, greeting)
    is_by_default = "gpus" not in greeting.options and not (job and job.reserved)
    if job and _is_jobs_list(ledger, job, sight) and not (is_by_default and _may_stray(ledger, job, sight)):
        joining.member_of(ledger, job, peer.process, "cuda")
        _keep_on(ledger, event.ticket, job, sight)
        return
    has_cards = bool(job and job.reserved_gpus)
    if not (has_cards or _wants_cards(ledger, peer, greeting, sight, options)):
        ledger.answers.append(do.Placed(event.ticket))
        return
    if not sight.is_surveyed:
        ledger.answers.append(do.Placed(event.ticket, needs_survey=True))
        return

    shown = placement.visible(ledger, sight.shown, sight.cards)
    if has_cards:
        assert job
        # A container of its own may have other cards than the rest of the job.
        is_placed = sight.cards is None or set(job.reserved_gpus) <= set(sight.cards)
    else:
        job = _queue(ledger, event, job, options, shown)
        is_placed = job is not None
    if not (job and is_placed):
        ledger.answers.append(do.Placed(event.ticket))
        return
    asking = Asking(event.ticket, sight.variable, tuple(shown), options.device_ids, is_by_default)
    member = joining.member_of(ledger, job, peer.process, "cuda")
    lifecycle.set_askings(ledger, member, [*member.askings, asking])
    answer(ledger, job)
    for waiter in job.waiters:
        if waiter.reserves and waiter.announced_at is not None:
            admission.announce(ledger, waiter)


def _wants_cards(ledger: Ledger, peer: on.Peer, greeting: Greeting, sight: Sight, options: Options) -> bool:
    if tree.process_name(peer.command) in _MONITORS:
        return False
    if "gpus" in greeting.options:
        return True
    # The default is not for a process whose cards were chosen already, nor may it hide the cards of a job
    # that the process has reserved through the Python API.
    is_chosen = sight.given and ",".join(sight.given) == sight.variable
    owns = any(
        isinstance(who, Job) and who.owner and who.owner.process == peer.process
        for who in ledger.watched.get(peer.process, ())
    )
    return "gpus" in options and not (is_chosen or owns)


def _queue(
    ledger: Ledger, event: on.Place, job: Job | None, options: Options, shown: list[Card]
) -> Job | None:
    """Returns the job, unless the process is to see what it would have seen anyway."""
    peer, greeting, sight = event.peer, parse_greeting(event.text), parse_sight(event.text)
    if job and job.is_asking:
        return job
    count, is_by_default = options.gpus or 1, "gpus" not in greeting.options
    # Such a worker's launcher has handed out the cards by itself.
    has_launcher = sight.variable is not None and greeting.job_pid not in (None, peer.process.pid)
    if is_by_default:
        is_left_alone = not shown or (has_launcher and len(shown) == 1)
    else:
        is_left_alone = has_launcher and count > len(shown)
    if is_left_alone:
        return None
    drafted = job or joining.draft(ledger, peer, greeting, options)
    usable_count = placement.most_usable(drafted, shown)
    count = min(count, usable_count) if is_by_default else count
    placement.require(count, shown, placement.limited_by(ledger, sight.variable, shown))

    held = [share.card for share in job.shares.values() if share.admitted] if job else []
    if job and (held or job.waiters or job.reserved):  # its store was lost, or not all its processes ask
        if len(held) != count or job.waiters or job.reserved:
            return None
        lifecycle.keep(job, held)
        ledger.unsaved[job] = None
        return job

    placement.possible(drafted, drafted.options, shown, count)
    if not job:
        joining.enter(ledger, drafted, peer, greeting)
        if "limit" not in options:
            ledger.answers.append(do.Placing(event.ticket, joining.NO_LIMIT))
    if is_by_default and count < usable_count and (sight.variable or greeting.is_rank):
        text = message(
            f"{wording.named(drafted)} gets {count} of the {usable_count} GPUs, which is the config's "
            "default.",
            f"For all of them, set GPUQUOTA_GPUS={usable_count}",
        )
        ledger.answers.append(do.Placing(event.ticket, text))
    lifecycle.enqueue(ledger, Waiter(drafted, shown, count, ledger.now, options.wait, reserves=True))
    return drafted


def answer(ledger: Ledger, job: Job) -> None:
    """Tells those who have asked, if the job has its cards."""
    for asking in lifecycle.take_askings(ledger, job) if job.reserved_gpus else ():
        own = [job.shares[uuid].card for uuid in job.reserved_gpus]
        peers = spill.choose_peers(job, list(asking.shown))
        # It was started before the job had cards, so its variable is in the machine's terms.
        seen = [card for card in own if card in asking.shown]
        if asking.is_by_default and asking.shown and not seen:
            ledger.answers.append(do.Placed(asking.ticket))
            continue
        if not seen:
            ledger.answers.append(do.Placing(asking.ticket, _stays(job, asking.variable)))
        given, shown = (tuple(card.uuid for card in (*cards, *peers)) for cards in (own, seen or own))
        ledger.answers.append(do.Placed(asking.ticket, given, shown, asking.device_ids == "index"))


def withdraw(ledger: Ledger, event: on.Unplace) -> None:
    for member in [who for who in ledger.watched.get(event.process, ()) if isinstance(who, Member)]:
        others = [asking for asking in member.askings if asking.ticket != event.asked]
        lifecycle.set_askings(ledger, member, others)
        lifecycle.tidy(ledger, member.job)


def _is_jobs_list(ledger: Ledger, job: Job, sight: Sight) -> bool:
    """A job with a limit of its own inherits its parent's, as do the workers that it starts early."""
    own, given = job.reserved_gpus, sight.given
    if not own or len(given) < len(own) or (len(given) > len(own) and not job.options.spill.peer_bytes):
        return False
    if not given[0].isdigit():
        return list(given[: len(own)]) == own
    if job.reserved or not sight.is_surveyed:  # an owner writes the list before any process starts
        return job.reserved
    by_bus = sight.cards or [card.uuid for card in placement.visible(ledger, None)]
    numbered = _numbered(by_bus)
    return [numbered.get(name) for name in given[: len(own)]] == own


def _may_stray(ledger: Ledger, job: Job, sight: Sight) -> bool:
    """Whether the program names only other cards than the job's, as far as is known without a survey."""
    if any(map(all, _readings(sight))):
        return False
    shown = placement.visible(ledger, sight.shown, sight.cards)
    return not (sight.is_surveyed and any(card.uuid in job.reserved_gpus for card in shown))


def _numbered(cards: Sequence[str]) -> dict[str, str]:
    return {str(number): card for number, card in enumerate(cards)}


def _readings(sight: Sight) -> tuple[list[str | None], list[str | None]]:
    """The program may pick from the job's list, or count in it from 0 as it would in a container."""
    given, numbered = sight.given, _numbered(sight.given)
    names = given if sight.variable is None else [name.strip() for name in sight.variable.split(",")]
    return [_copied_from(given, name) for name in names], [numbered.get(name) for name in names]


def _keep_on(ledger: Ledger, ticket: on.Ticket, job: Job, sight: Sight) -> None:
    given, (copied, counted) = sight.given, _readings(sight)
    picked = next((found for found in (copied, counted) if all(found)), None)
    if not picked:
        ledger.answers.append(do.Placing(ticket, _stays(job, sight.variable)))
    shown = tuple(dict.fromkeys(filter(None, picked or given)))
    is_translation = picked is counted and not given[0].isdigit()
    ledger.answers.append(do.Placed(ticket, given, shown, is_translation=is_translation))


def _copied_from(given: tuple[str, ...], name: str) -> str | None:
    found = [each for each in given if each == name or (name.startswith("GPU-") and each.startswith(name))]
    return found[0] if len(found) == 1 else None


def _stays(job: Job, variable: str | None) -> str:
    cards = [job.shares[uuid].card for uuid in job.reserved_gpus]
    return message(
        f"the program has set CUDA_VISIBLE_DEVICES to {quoted(variable or '')}, but {wording.named(job)} was "
        f"given {wording.gpus(cards)}, and stays there.",
        "To choose cards, set that before the job starts. For more of them, use --gpus or GPUQUOTA_GPUS.",
    )

"""Asks the broker for ids, and whether a job could ever be served."""

from gpuquota.clients.api.channel import DEFAULT_TIMEOUT_SECONDS, Channel, Control, is_too_new
from gpuquota.clients.environment import new_token
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error, InvalidValue


def book(control: Control, job: messages.Reserve, count: int, highest_id: int) -> messages.Booked:
    control.rendezvous.needed_cards = job.cards or []
    try:
        return control.call(messages.Book(job, count, highest_id), messages.Booked)
    except InvalidValue as error:
        raise _explained(error) from None


def introduce(channel: Channel, highest_id: int) -> None:
    """A broker that has lost its store must not give other jobs the ids of ours."""
    request = messages.Book(messages.Reserve(new_token(), "runner", limit="1MiB"), 0, highest_id)
    try:
        channel.call(request, messages.Booked, DEFAULT_TIMEOUT_SECONDS)
    except Error as error:
        if isinstance(explained := _explained(error), BrokerUnavailable):
            raise explained from None


def _explained(error: Error) -> Error:
    if is_too_new(messages.Book, error):
        return BrokerUnavailable(
            "the broker is of an older release, which takes no submitted jobs. Restart it from this one: "
            "running jobs carry on. Until then, use gpuquota run"
        )
    return error

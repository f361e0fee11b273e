"""Turns what a caller of `run` or `Client.reserve` asks for into a request. Bad values fail here, at once."""

from collections.abc import Mapping, Sequence

from gpuquota.clients.api import numbering
from gpuquota.clients.environment import new_token
from gpuquota.quota import messages, reserve
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.options import Options
from gpuquota.quota.sizes import parse_size
from gpuquota.quota.text import printable
from gpuquota.quota.tree import default_name


def reservation_request(
    command: Sequence[str], options: Options, environ: Mapping[str, str] | None = None
) -> messages.Reserve:
    """`environ` is the job's, if that is not this process's."""
    if options.gpus and options.device:
        raise InvalidValue("give either the number of GPUs or the devices, not both")
    choice = {name: value for name, value in (environ or {}).items() if name.startswith("CUDA_")}
    cards, visible = numbering.survey(choice)
    request = reserve.request_for(
        Options(name=default_name(command)) | options,
        token=new_token(),
        command=printable(" ".join(command)),
        visible=visible,
    )
    request.cards = cards
    return request


def size_text(size: str | int | None) -> str | None:
    """A limit or request as the broker reads it."""
    return None if size is None else str(parse_size(size))

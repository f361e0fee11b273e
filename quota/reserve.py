"""A job's options in a `Reserve`. Those of version 1 have fields of their own, and later ones share one."""

from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.messages import Reserve
from gpuquota.quota.options import FLAG, OPTIONS, Options
from gpuquota.quota.text import quoted


def request_for(options: Options, token: str, command: str, visible: str | None) -> Reserve:
    texts = options.texts()
    request = Reserve(
        token=token,
        name=options.name,
        limit=texts.get("limit"),
        request=texts.get("request"),
        gpus=options.gpus,
        devices=list(options.device),
        visible=visible,
        wait_seconds=options.wait,
        hold=options.hold,
        allocator=texts.get("allocator"),
        scope=texts.get("scope"),
        spill=texts.get("spill"),
        command=command,
        gives_back=bool(options.on_pressure),
    )
    # What is only a flag is for `run` itself.
    rest = texts.keys() - _fields(request).keys()
    request.options = {name: texts[name] for name in sorted(rest) if OPTIONS[name].places != {FLAG}}
    return request


def options_of(request: Reserve) -> Options:
    """Raises InvalidValue, also for an option of a later release: to ignore one could harm the job."""
    if unknown := request.options.keys() - {name for name, option in OPTIONS.items() if option.places}:
        raise InvalidValue(f"this broker is too old to know the option {quoted(min(unknown))}. Upgrade it")
    return Options.parse(request.options | _fields(request))


def _fields(request: Reserve) -> dict[str, object]:
    return {
        "name": request.name,
        "limit": request.limit,
        "request": request.request,
        "gpus": request.gpus,
        "device": request.devices or None,
        "wait": request.wait_seconds,
        "hold": request.hold or None,
        "allocator": request.allocator or None,
        "scope": request.scope or None,
        "spill": request.spill or None,
    }

"""A real broker that speaks as a later release might.

Every report has the field `novel`. A job whose name starts with "sleeper" is `dozing`, a buffer is `moving`
and the self-test is `waived`. A `dozed` event comes before each event, and a `progress` reply before each
reply. With a file named `mute`, `progress` is all that `why` gets.
Every frame has a new flag, and a frame of a new kind follows it.
"""

import functools
import os

import msgspec

from gpuquota.broker.core.link import Link
from gpuquota.broker.serving.control import Control
from gpuquota.cli.main import main
from gpuquota.quota import messages

NEW_KIND = 999
NEW_FLAG = 1 << 31


class Progress(msgspec.Struct, tag_field="type", tag="progress"):
    percent: int = 50


@functools.cache
def with_field(kind):
    novel = ("novel", str, f"{kind.__name__}\x1b[2J")
    return msgspec.defstruct(kind.__name__, [novel], bases=(kind,))


def later(value):
    if isinstance(value, list):
        return [later(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    fields = {name: later(field) for name, field in msgspec.structs.asdict(value).items()}
    if isinstance(value, messages.JobStatus) and value.name.startswith("sleeper"):
        fields["state"] = "dozing\x07" if value.name.endswith("bell") else "dozing"
    elif isinstance(value, messages.BufferStatus):
        fields["state"] = "moving"
    elif isinstance(value, messages.GpuStatus):
        fields["self_test"] = "waived"
    return with_field(type(value))(**fields)


def reply(control, caller, body, send=Control._send):
    outcome = send(control, caller, Progress())
    if isinstance(body, messages.Explanation) and os.path.exists("mute"):
        return outcome
    if isinstance(body, messages.Event):
        send(control, caller, later(msgspec.structs.replace(body, kind="dozed\x07")))
    return send(control, caller, later(body))


def frame(link, kind, text="", fd=-1, send=Link.send, **fields):
    is_sent = send(link, kind, text, fd, **fields | {"flags": fields.get("flags", 0) | NEW_FLAG})
    send(link, NEW_KIND, "gpuquota: news from a later broker", gpu=fields.get("gpu", ()))
    return is_sent


Control._send, Link.send = reply, frame
main(["serve"])

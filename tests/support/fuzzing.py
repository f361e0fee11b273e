"""Fuzz targets for the parsers in Python. Each takes any bytes, and raises only on a finding.

    pip install atheris && PYTHONPATH=tests python -m support.fuzzing TARGET -max_total_time=600

An input that fails is written to crash-*. Mend its kind, and keep it as a test in test_parsers.py.
"""

import gc
import sys
import tempfile
import types
from pathlib import Path

from gpuquota.quota import messages as say
from gpuquota.quota.config import parse_config
from gpuquota.quota.errors import ConfigError, InvalidValue
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs.greeting import parse_greeting
from gpuquota.quota.sizes import MAX_BYTES, MAX_SECONDS, format_duration, parse_duration, parse_size
from gpuquota.quota.values import parse_spill
from support import ROOT, GiB
from support.model.world import World

WATCHED = ("gpuquota.quota", "tomllib")
KEPT = ROOT / "tests/rules/version1"
_tried = set()


def assert_safe(text):
    """A terminal shows it as it is, and it is not as long as its author likes."""
    assert text.replace("\n", "").isprintable() and len(text) < 4096, text


def sizes(data):
    text = data.decode(errors="surrogateescape")
    try:
        size = parse_size(text)
        assert 0 < size.of(16 * GiB) <= MAX_BYTES and parse_size(str(size)) == size
        assert not set(text) & set("-+,")
    except InvalidValue as error:
        assert_safe(str(error))
    try:
        seconds = parse_duration(text)
        assert 0 <= seconds <= MAX_SECONDS
        assert abs(parse_duration(format_duration(seconds)) - seconds) <= 0.01 + seconds / 10
    except InvalidValue as error:
        assert_safe(str(error))


def spill(data):
    try:
        tiers = parse_spill(data.decode(errors="surrogateescape"))
        assert 0 < max(tiers.peer_bytes, tiers.host_bytes) <= MAX_BYTES and parse_spill(str(tiers)) == tiers
    except InvalidValue as error:
        assert_safe(str(error))


def _busy_world(config=""):
    world = World([16 * GiB] * 2, config)
    world.job("12GiB", 3 * GiB, request="1GiB", job="token")
    return world


def _check(world, replies=()):
    """Whatever was let in can be shown, stored, restored and ended."""
    status = world.status()
    say.encode(say.Reply(0, say.StatusReply(status)))
    for reply in replies:
        assert say.decode_reply(say.encode(say.Reply(0, reply))).body == reply
        assert_safe(getattr(reply, "message", ""))
    for text in [job.name for job in status.jobs] + [event.message for event in world.events]:
        assert_safe(text)
    world.logs.clear()
    world.restart()
    assert not world.logs


def variables(data):
    try:
        _join(parse_greeting(data), data)
    except InvalidValue as error:
        assert_safe(str(error))


def _join(greeting, data):
    """Most changes to the text mean nothing new, and a world takes a thousand times longer than a parse."""
    if greeting in _tried:
        return
    _tried.add(greeting)
    world = _busy_world()
    process = world.process("1GiB")
    steps = world.rules.handle(on.Hello("ticket", process.peer, data), world.now)
    (answer,) = [step for step in steps if isinstance(step, do.Welcome | do.Refuse)]
    if isinstance(answer, do.Refuse):
        return assert_safe(answer.text)
    world.store |= {step.key: step.value for step in steps if isinstance(step, do.Store)}
    _check(world)


def control(data):
    request = say.decode_request(data)
    if isinstance(request, say.Reply):
        return assert_safe(say.decode_reply(say.encode(request)).body.message)
    world = _busy_world()
    _check(world, world.send(request.body, world.process("1GiB")))


def config(data):
    try:
        parsed = parse_config(data, user_exists=lambda name: False)
    except ConfigError as error:
        assert str(error).startswith("config.toml")
        return assert_safe(str(error))
    for warning in parsed.warnings:
        assert_safe(warning)
    world = _busy_world()
    world.feed(on.Configure(parsed))
    world.process("2GiB", name="chat", user="user1").context()
    world.status()


def seeds(target):
    return {
        sizes: [b"4GiB", b" 0.5 g ", b"25%", b"max", b"1h30m", b"500ms"],
        spill: [b"peer:8GiB,host:16GiB", b" Host : 0.5g"],
        variables: [
            b"limit=4GiB\0request=25%\0allocator=pool\0name=x\0wait=30s\0scope=process\0spill=\0",
            b"limit=12GiB\0job=token\0job_limit=12G\0job_name=y\0job_pid=1\0gpus=1\0resume=z\0ranked=1\0spill=host:1G\0",
        ],
        control: (KEPT / "requests.jsonl").read_bytes().splitlines(),
        config: [(KEPT / "config.toml").read_bytes()],
    }[target]


TARGETS = {target.__name__: target for target in (sizes, spill, variables, control, config)}

if __name__ == "__main__":
    import atheris

    # Not through its import hook, which an editable install's finder comes before.
    for function in gc.get_objects():
        if isinstance(function, types.FunctionType) and (function.__module__ or "").startswith(WATCHED):
            atheris.instrument_func(function)
    chosen = TARGETS[sys.argv.pop(1)]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(chosen)):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], chosen)
        atheris.Fuzz()

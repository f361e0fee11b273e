"""The control protocol and the stored records. version1/ never changes: later releases open it."""

import ctypes
import json
from pathlib import Path

import msgspec
import pytest

from gpuquota.quota import errors, wire
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.invariants import CheckedRules
from support import GiB, MiB
from support.model.world import World, config_of

KEPT = Path(__file__).parent / "version1"


def includes(now, then):
    """Fields may be added, and none may change."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then


@pytest.mark.parametrize(
    ("name", "decode"), [("requests", say.decode_request), ("replies", say.decode_reply)]
)
def test_version_1_messages_keep_their_meaning(name, decode):
    lines = (KEPT / f"{name}.jsonl").read_bytes().splitlines()
    assert len(lines) >= 10
    for line in lines:
        assert includes(json.loads(say.encode(decode(line))), json.loads(line))


def test_version_1_store_gives_the_same_ledger():
    records = {
        key: json.dumps(value).encode()
        for key, value in json.loads((KEPT / "store.json").read_text()).items()
    }
    rules = CheckedRules(config_of(""), None, say.BrokerStatus(1, "0"), 0.0, "new")
    rules.handle(on.CardFound(World.uuid(0), 0, "Model", 16 * GiB, 0), 200.0)
    rules.handle(on.Restore(records), 200.0)
    assert [
        (
            job.name,
            job.user.name,
            len(job.members),
            job.claimed_bytes,
            str(job.options.limit),
            len(job.waiters),
        )
        for job in rules.ledger.jobs.values()
    ] == [
        ("train", "user0", 1, 4608 * MiB, "10GiB", 0),
        ("serve", "user1", 1, 6 * GiB, "6GiB", 0),
        ("late", "user2", 0, 0, "8GiB", 1),
    ]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'{"id": 3, "version": 2, "body": 0}', "broker speaks version 1"),
        (b'{"id": 3, "version": 1, "body": {"type": "why"}}', "malformed"),
        (b"\xff", "malformed"),
        pytest.param(b" " * 70_000, "over the limit", id="huge"),
    ],
)
def test_bad_request_gets_a_reply_that_says_why(data, expected):
    reply = say.decode_request(data)
    assert expected in reply.body.message
    assert reply.id == (3 if b'"id"' in data else 0)


def test_reply_of_another_version_or_none_is_a_clear_error():
    with pytest.raises(errors.BrokerUnavailable, match="version 9"):
        say.decode_reply(msgspec.json.encode(say.Reply(1, say.Done(), 9)))
    with pytest.raises(errors.BrokerUnavailable, match="cannot be read"):
        say.decode_reply(b"{")


def test_errors_keep_their_type_and_figures_on_the_way():
    error = say.Failure.of(errors.QuotaExceeded("full", 1, 2, 3)).exception()
    assert isinstance(error, MemoryError)
    assert (error.requested_bytes, error.used_bytes, error.limit_bytes) == (1, 2, 3)
    assert type(say.Failure.of(errors.DeviceFull("full")).exception()) is errors.DeviceFull
    assert type(say.Failure("Newer", "text").exception()) is errors.Error


def test_rows_of_the_credit_page_share_no_cache_line():
    assert wire.Page.rows.offset % 64 == ctypes.sizeof(wire.Row) % 64 == 0

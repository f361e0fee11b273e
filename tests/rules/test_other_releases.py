"""Every reply that the types allow: the first release can read it, and we can read it with more in it.

The examples are made from the types, so a new state, kind, field or reply is tried without being listed.
"""

import json
import pickle

import msgspec
import pytest
from msgspec import inspect

from gpuquota.quota import errors, released, widening
from gpuquota.quota import messages as say
from gpuquota.quota.rules.instructions import Terminate
from support import version1

PLAIN = {inspect.StrType: "text", inspect.IntType: 1, inspect.FloatType: 1.5, inspect.BoolType: True}


def examples(kind, more=()):
    """JSON values that take each choice in a type once. `more` is added to its words and its fields."""
    match kind:
        case inspect.LiteralType():
            return [*more, *kind.values]
        case inspect.UnionType():
            return [each for member in kind.types for each in examples(member, more)]
        case inspect.ListType() | inspect.VarTupleType():
            return [*([each] for each in examples(kind.item_type, more)), []]
        case inspect.DictType():
            return [{"key": each} for each in examples(kind.value_type, more)]
        case inspect.TupleType():
            return [[examples(item, more)[0] for item in kind.item_types]]
        case inspect.NamedTupleType():
            return [[examples(field.type, more)[0] for field in kind.fields]]
        case inspect.StructType() | inspect.DataclassType():
            choices = {field.encode_name: examples(field.type, more) for field in kind.fields}
            first = {kind.tag_field: kind.tag} if getattr(kind, "tag", None) else {}
            first |= {name: values[0] for name, values in choices.items()}
            first |= {name: [{"a": 1}] for name in more}
            return [first, *(first | {name: each} for name, values in choices.items() for each in values[1:])]
    return [None if isinstance(kind, inspect.NoneType) else PLAIN[type(kind)]]


BODIES = examples(inspect.type_info(say.ReplyBody))
LATER_BODIES = examples(inspect.type_info(say.ReplyBody), more=["novel"])


def decoded(body, version=1):
    return say.decode_reply(json.dumps({"id": 1, "version": version, "body": body}).encode()).body


def on_the_wire(body):
    return json.loads(say.encode(say.Reply(1, body)))


def example(bodies, tag):
    return json.loads(json.dumps(next(body for body in bodies if body["type"] == tag)))


def test_first_release_can_read_whatever_it_is_told():
    for body in BODIES + LATER_BODIES:
        if (told := released.readable(decoded(body))) is not None:
            assert version1.can_read(on_the_wire(told)), f"quota/released.py needs a fallback for {body}"


def test_what_the_first_release_can_read_reaches_it_unchanged():
    readable = [body for body in BODIES if version1.can_read({"id": 1, "body": body})]
    assert len({body["type"] for body in readable}) == 13
    for body in readable:
        assert on_the_wire(released.readable(decoded(body)))["body"] == body


def test_first_release_can_read_an_order_to_stop_a_job():
    for order in examples(inspect.type_info(Terminate)):
        assert version1.can_read(order, "Terminate")


@pytest.mark.parametrize(
    ("pids", "reason", "expected"),
    [([7], None, ("running", "novel")), ([], "after job 3", ("waiting", "novel: after job 3"))],
)
def test_new_state_becomes_the_nearest_with_the_truth_as_its_reason(pids, reason, expected):
    job = say.JobStatus("1", "train", "user0", "novel", reason, pids, 0, None, [])
    told = released.readable(say.JobReply(job)).job
    assert (told.state, told.reason) == expected
    assert (job.state, job.reason) == ("novel", reason)


def test_new_event_kind_and_new_reply_type_are_left_out():
    assert released.readable(say.Event("novel", 0.0, "text")) is None
    assert released.readable(msgspec.defstruct("Progress", [], tag="progress")()) is None


def test_new_words_and_fields_are_kept_at_every_depth():
    for body in LATER_BODIES:
        kept = on_the_wire(decoded(body))["body"]
        assert {"novel": body["novel"]} | kept == body  # what only wraps a report need not keep its own


def test_later_status_is_still_a_status():
    body = example(LATER_BODIES, "statusreply")
    status = decoded(body).status
    share = status.jobs[0].gpus[0]
    assert isinstance(status, say.Status) and isinstance(share, say.ShareStatus)
    assert share["novel"] == share.novel == dict(share)["novel"] == [{"a": 1}]
    assert "novel" in share and share.unknown_keys == ("novel",)
    with pytest.raises(KeyError):
        share["unknown_keys"]
    assert status == decoded(body).status == pickle.loads(pickle.dumps(status))


def test_later_report_keeps_its_defaults_and_its_required_fields():
    assert widening.read({"pid": 1, "version": "9", "novel": 0}, say.BrokerStatus).warnings == []
    with pytest.raises(msgspec.ValidationError, match="version"):
        widening.read({"pid": 1, "novel": 0}, say.BrokerStatus)


@pytest.mark.parametrize(
    "key", ["keys", "unknown_keys", "__class__", "_0", "a-b", "", "class", "\x1b", '"\\']
)
def test_field_may_have_any_name(key):
    event = decoded(example(BODIES, "event") | {key: 5, "x y": 6})
    shown = {"\x1b": "?", '"\\': "??"}.get(key, key)
    assert dict(event)[shown] == msgspec.to_builtins(event)[shown] == 5 and event["x y"] == 6


def test_reply_of_a_new_type_is_named():
    assert decoded({"type": "progress", "percent": 50}) == say.Unknown("progress")


@pytest.mark.parametrize("body", [None, {}, {"type": "jobreply", "job": 3}, {"type": "history", "jobs": 3}])
def test_malformed_reply_is_still_an_error(body):
    with pytest.raises(errors.BrokerUnavailable, match="cannot be read"):
        decoded(body)
    with pytest.raises(errors.BrokerUnavailable, match="version 2"):
        decoded(body, version=2)

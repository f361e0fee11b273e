"""The table of options, and the rule for which job a process is in."""

import pytest

from gpuquota.quota import reserve, tree
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.options import FLAG, OPTIONS, VARIABLE, Options, given_in
from gpuquota.quota.rules.jobs.greeting import parse_greeting
from support import ROOT, GiB

TYPED = {
    "limit": "4 g",
    "request": "25%",
    "name": " train ",
    "wait": 1.5,
    "gpus": "2",
    "device": [1, "GPU-8f"],
    "device_ids": "index",
    "hold": "1",
    "on_pressure": "./unload",
    "measure": True,
    "allocator": " Pool",
    "scope": "process",
    "spill": "host:1g",
    "job_request": "25%",
}


def test_every_option_reads_back_what_it_spells():
    options = Options.parse(TYPED)
    spelt = {"limit": "4GiB", "name": "train", "wait": "1500ms", "device": "1,GPU-8f", "hold": "True"}
    spelt |= {"measure": "True", "allocator": "pool", "spill": "host:1GiB"}
    assert options.texts() == TYPED | spelt
    assert len({options, Options.parse(options.texts()), Options()}) == 2
    assert repr(Options(gpus=2, name=None)) == "Options({'gpus': '2'})"


def test_reserve_carries_all_but_what_is_for_run_itself():
    options = Options.parse(TYPED)
    request = reserve.request_for(options, "token", "", None)
    assert request.options == {"device_ids": "index", "job_request": "25%"}
    assert reserve.options_of(request) == options.replace(on_pressure=None, measure=None)


def test_option_of_a_later_release_is_refused_and_not_ignored(world):
    assert 'too old to know the option "later"' in world.run("4GiB", options={"later": "1h"}).final.message


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("wait", True, "is not a duration"),
        ("wait", float("nan"), "zero or more"),
        ("gpus", 1.5, "not a number of GPUs"),
        ("device", "0,", "missing from the list"),
        ("name", 7, "must be text"),
        ("name", "x" * 129, "at most 128 characters, not 129"),
        ("hold", "perhaps", "is not a switch"),
    ],
)
def test_bad_value_is_named(name, value, expected):
    with pytest.raises(InvalidValue, match=expected):
        Options.from_keywords({name: value})


def test_option_is_a_keyword_only_where_it_has_a_meaning():
    with pytest.raises(TypeError, match="'scope' is not a setting"):
        Options.from_keywords({"scope": "process"})
    assert Options.from_keywords({"scope": "process", "spill": ""}, VARIABLE) == Options(scope="process")


@pytest.mark.parametrize(
    ("text", "expected"),
    [(b"limit=1GiB\0too_long=1\0", "too long together"), (b"job=\x01", "GPUQUOTA_JOB: ")],
)
def test_hello_that_cannot_be_trusted_is_refused(text, expected):
    with pytest.raises(InvalidValue, match=expected):
        parse_greeting(text)


def test_every_option_that_users_give_is_documented():
    flags, variables = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "configuration.md"))
    for option in given_in(FLAG).values():
        assert f"| `{option.flag}" in flags
        assert VARIABLE not in option.places or f"| `{option.variable}`" in variables
    assert all(option.help for option in OPTIONS.values() if FLAG in option.places)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"LIMIT": "4GiB"}, tree.OWN),
        ({"JOB": "", "LIMIT": "4GiB", "JOB_LIMIT": "4GiB"}, tree.OWN),
        ({"JOB": "a"}, tree.SHARED),
        ({"JOB": "a", "LIMIT": "4096m", "JOB_LIMIT": "4GiB"}, tree.SHARED),
        ({"JOB": "a", "LIMIT": "25%", "JOB_LIMIT": "4GiB"}, tree.OWN),
        ({"JOB": "a", "LIMIT": "4GiB"}, tree.OWN),
        ({"JOB": "a", "LIMIT": "4GiB", "JOB_LIMIT": "4"}, tree.OWN),
        ({"JOB": "a", "LIMIT": "4GiB", "JOB_LIMIT": "4GiB", "SCOPE": " Process"}, tree.PER_PROCESS),
    ],
)
def test_which_job_a_process_is_in(variables, place):
    assert tree.place_of({f"GPUQUOTA_{key}": value for key, value in variables.items()}) == place


@pytest.mark.parametrize("request_", ["4GiB", "25%"])
def test_child_keeps_its_parents_request_only_within_its_own_limit_in_any_unit(world, request_):
    root = world.job("50%", request=request_)
    for limit in ("1GiB", "12.5%", "5GiB"):
        assert root.child(limit=limit).context() is True
    assert [job.gpus[0].request_bytes for job in world.status().jobs] == [4 * GiB, GiB, 2 * GiB, 4 * GiB]
    child = root.child(limit="1GiB", request="2")
    assert child.context() is False and "GPUQUOTA_REQUEST" in child.heard[-1]


def test_request_above_the_limit_is_still_refused_where_nobody_inherited_it(world):
    job = world.process("1GiB", request="25%")
    assert job.context() is False and "above the limit" in job.heard[-1]


@pytest.mark.parametrize(("device", "reserved"), [('"01"', [0, 2 * GiB]), ('"GPU-000"', [0, 0])])
def test_reservation_names_its_card_as_cuda_would(make_world, device, reserved):
    config = f'[reservations.chat]\nuser = "user1"\ndevice = {device}\nrequest = "2GiB"'
    world = make_world([16 * GiB] * 2, config)
    assert [gpu.reserved_bytes for gpu in world.status().gpus] == reserved
    assert ["(2 UUIDs start like that)" in line for line in world.logs] == [True] * (not any(reserved))

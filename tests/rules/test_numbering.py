"""Which cards a caller has: by its own list of UUIDs, and never by the broker's numbers."""

import pytest

from support import GiB
from support.model.world import World

A, B, C = (World.uuid(index) for index in range(3))


@pytest.fixture
def world(make_world):
    return make_world([16 * GiB] * 3, "[users.user1]\ngpus = 2\ndevice_ids = 'index'")


def given(runner):
    return [share.uuid for share in runner.final.job.gpus]


def test_run_is_given_only_what_its_caller_can_open(world):
    assert given(world.run("4GiB", cards=[C])) == [C]
    assert given(world.run("4GiB", cards=["GPU-new", B], visible=f"GPU-new,{B}")) == [B]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gpus": 2, "cards": [B]}, "of the broker's 3 this process can open 1"),
        ({"cards": ["GPU-new"], "visible": "GPU-new"}, "none of the GPUs that this process can open"),
        ({"devices": ["0"], "cards": [B]}, "cannot open GPU 0"),
        ({"devices": ["0"], "visible": B}, "which leaves GPU 1"),
    ],
)
def test_refusal_says_what_hides_the_cards(world, fields, expected):
    assert expected in world.run("4GiB", **fields).final.message


def test_config_gives_the_count_unless_fewer_are_seen_or_the_job_names_its_own(world):
    cases = [({}, 2), ({"visible": C}, 1), ({"devices": ["0"]}, 1), ({"gpus": 3}, 3)]
    assert [len(given(world.run("1GiB", "user1", **fields))) for fields, _ in cases] == [n for _, n in cases]
    assert [world.run("1GiB", user).final.device_ids for user in ("user0", "user1")] == ["uuid", "index"]


def test_job_that_may_borrow_the_whole_card_gets_the_emptiest(world):
    world.job("12GiB")
    assert given(world.run("max", request="1GiB", visible=f"{A},{B}")) == [B]

"""Shared buffers: who gets one, who pays, and how long it lasts."""

from dataclasses import replace

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import buffers
from support import GiB, MiB
from support.model.process import WAITING
from support.model.sharer import Sharer

QUOTA = '[users.user0]\nquota = "8GiB"'


def published(world, name="weights", size=5 * GiB, user="user0", **options):
    creator = Sharer(world, user, "creator")
    use = creator.want(name, size, **options)
    assert creator.publish(use) is True
    return creator, use


def states(world):
    return [(buffer.name, buffer.state, len(buffer.pids)) for buffer in world.status().buffers]


def test_it_is_charged_once_to_the_card_and_the_quota_until_its_last_user_lets_go(make_world):
    world = make_world(config=QUOTA)
    creator, first = published(world, size=5 * GiB - 1)
    other = Sharer(world)
    second = other.attach("weights")
    assert other.uses[second].size_bytes == 5 * GiB - 1
    card = world.status().gpus[0]
    assert (card.shared_bytes, card.unmanaged_bytes, card.available_bytes) == (5 * GiB, 0, 11 * GiB)

    world.configure(QUOTA)
    late = world.run("4GiB")
    creator.let_go(first)
    assert states(world) == [("weights", "ready", 1)] and not late.admitted
    other.let_go(second)
    assert states(world) == [] and late.admitted


def test_attachers_wait_for_the_publication_or_hear_why_there_is_none(make_world):
    world = make_world([16 * GiB] * 2)
    creator, early, hasty = Sharer(world, name="creator"), Sharer(world), Sharer(world)
    assert early.attach("weights") == WAITING
    assert "no job of user0 has created it" in hasty.attach("weights", wait_seconds=0).message
    use = creator.want("weights", GiB)
    assert hasty.attach("weights", wait_seconds=5) == WAITING
    world.advance(5.01)
    assert 'within 5s: job "creator" has not published it' in hasty.result.message
    assert states(world) == [("weights", "loading", 1)]
    creator.publish(use)
    assert early.result in early.uses
    assert "it is on GPU 0" in hasty.attach("weights", index=1, wait_seconds=0).message
    assert Sharer(world, "user1").attach("weights", wait_seconds=0).error == "NoSuchBuffer"


@pytest.mark.parametrize("how", ["kill", "let_go", "abandon"])
def test_when_the_creator_goes_attachers_are_told_and_one_other_creates_it(world, how):
    creator, attacher, other, second, third = (Sharer(world) for _ in range(5))
    size = 7 * GiB if how == "abandon" else 9 * GiB  # two of the latter do not fit
    use = creator.want("weights", size, attach=True)
    assert attacher.attach("weights") == other.attach("index") == WAITING
    assert second.want("weights", size, attach=True) == third.want("weights", size, attach=True) == WAITING
    creator.kill() if how == "kill" else getattr(creator, how)(use)
    assert ("died" if how == "kill" else "let go") in attacher.result.message
    assert not second.uses[second.result].published and third.result == other.result == WAITING
    second.publish(second.result)
    assert third.uses[third.result].published


def test_kept_buffer_stays_until_its_user_or_an_admin_removes_it(world):
    published(world, keep=True)[0].kill()
    assert states(world) == [("weights", "ready", 0)] and not world.rules.idle
    whole = world.run("16GiB", user="user1")
    assert "shared buffers 5.0 GiB" in world.only_job().reason
    assert all(world.run("1GiB").admitted for _ in range(5)), "keeping them out would gain it nothing"
    whole.kill()

    server = Sharer(world)
    use = server.attach("weights")
    assert world.ask(say.Remove("weights"), "user1").error == "NoSuchBuffer"
    assert world.ask(say.Remove("weights", "user0"), "user1").error == "NotPermitted"
    assert '"user1" has no buffer' in world.ask(say.Remove("weights", "user1"), "root").message
    assert [buffer.pids for buffer in world.ask(say.Remove("weights")).buffers] == [[server.identity.pid]]
    published(world, size=GiB, keep=True)[0].kill()
    assert states(world) == [("weights", "removed", 1), ("weights", "ready", 0)]
    server.let_go(use)
    world.ask(say.Remove("weights", "user0"), "root")
    assert states(world) == []


def test_what_the_last_users_forked_child_pins_stays_charged(make_world):
    world = make_world(config=QUOTA)
    creator, _ = published(world)
    creator.kill(pinned=True)
    late = world.run("4GiB")
    world.advance(10)
    assert (world.only_job("creator").gpus[0].used_bytes, late.admitted) == (5 * GiB, False)
    creator.kill()
    world.advance(1)
    assert late.admitted


def test_it_takes_nothing_that_is_promised_or_waited_for(make_world):
    world = make_world(config=QUOTA)
    world.job("10GiB", user="user1")
    creator = Sharer(world)
    assert "has 6.0 GiB available" in creator.want("weights", 7 * GiB).message
    failure = creator.want("weights", 9 * GiB)
    assert (failure.error, failure.requested_bytes, failure.limit_bytes) == (
        "QuotaExceeded",
        9 * GiB,
        8 * GiB,
    )
    world.run("7GiB", user="user2")
    assert "another job waits" in creator.want("weights", GiB).message


def test_holder_and_borrowers_are_asked_for_its_room(world):
    world.start_holder(256 * MiB)
    creator, use = published(world, size=16 * GiB)
    creator.let_go(use)
    borrower = world.job("14GiB", 12 * GiB, request="1GiB", user="user1")
    assert creator.want("weights", 5 * GiB) == WAITING
    world.advance(2.01)
    assert creator.result.error == "DeviceFull" and borrower.pressures == [1280 * MiB] * len(
        borrower.pressures
    )
    assert creator.want("weights", 5 * GiB) == WAITING
    borrower.free(12 * GiB)
    world.advance(0.5)
    assert borrower.pressures and creator.result in creator.uses


def test_bad_requests_are_refused_with_their_cause(world, monkeypatch):
    creator, use = published(world)
    for name in ("", "x" * 129, "a\x1b[2J", "\udcff"):
        failure = creator.want(name, GiB)
        assert failure.error == "InvalidValue" and failure.message.isprintable()
    assert "cannot have" in creator.want("huge", 2**64 - 1).message
    assert creator.want("weights", 5 * GiB).error == "BufferExists"
    assert f"has {5 * GiB} bytes, not {GiB}" in creator.want("weights", GiB, attach=True).message
    job = world.job("1GiB")
    (answer,) = world.rules.handle(on.LeaveBuffer(1, job.member, world.uuid(0), 1), world.now)
    assert answer.failure.error == "NoSuchJob"
    world.holder_hangs = True
    assert "could not be made: out of memory" in creator.want("index", GiB).message

    monkeypatch.setattr(buffers, "MAX_BUFFERS_PER_USER", 1)
    monkeypatch.setattr(buffers, "MAX_BUFFER_USES_PER_USER", 2)
    assert "1 shared buffers, the most" in creator.want("index", GiB).message
    assert Sharer(world).attach("index") == WAITING
    assert "2 times, the most" in creator.attach("weights").message
    assert states(world) == [("weights", "ready", 1)] and use in creator.uses


def test_requests_that_overtake_the_making_of_a_buffer_lose_nothing(world):
    creator, gpu = Sharer(world).connect(), world.uuid(0)
    world.prompt = False

    def send(event):
        replies = []
        world.tickets[ticket := world.new_identity().pid] = creator, -1  # its answers go nowhere
        replies += world.feed(replace(event, ticket=ticket))
        return [step.failure.message for step in replies if isinstance(step, do.Fail)]

    want = on.WantBuffer(None, creator.member, gpu, 7, "weights", GiB, create=True)
    have = on.HaveBuffer(None, creator.member, gpu, 7, "weights", GiB, 7, published=True)
    send(want)
    assert "not been answered" in send(have)[0]
    world.feed(world.look(gpu)[0])
    assert "not been made" in send(have)[0]
    withdrawn, again = send(want)
    assert "withdrawn" in withdrawn and "being freed" in again
    send(replace(want, use=8))
    world.feed(world.look(gpu)[0])
    creator.hang_up()
    world.prompt = True
    assert states(world) == [] and world.available() == 16 * GiB


def test_new_broker_counts_it_at_once_and_shares_it_when_a_user_is_back(world):
    creator, _ = published(world, keep=True)
    loader = Sharer(world)
    use = loader.want("index", GiB)
    published(world, "unused", GiB, keep=True)[0].kill()
    world.restart()
    assert states(world) == [("weights", "recovering", 1), ("index", "loading", 1)]
    assert 'buffer "unused" of user0 ended with the last broker' in world.logs[-1]
    assert world.available() == 10 * GiB

    late = Sharer(world)
    assert "has restarted" in late.attach("weights", wait_seconds=0).message
    assert late.attach("weights") == WAITING
    world.reconnect()
    loader.publish(use)
    creator.kill()
    late.kill()
    assert states(world) == [("weights", "ready", 0), ("index", "ready", 1)]


def test_lost_store_is_made_up_for_from_the_users_but_a_false_claim_is_not_believed(world):
    creator, use = published(world)
    other = Sharer(world)
    other.attach("weights")
    world.restart(lose_store=True)
    assert world.status().gpus[0].unmanaged_bytes == 5 * GiB
    world.reconnect()
    card = world.status().gpus[0]
    assert (states(world), card.unmanaged_bytes, card.available_bytes) == (
        [("weights", "ready", 2)],
        0,
        11 * GiB,
    )
    claim = replace(creator.uses[use], ticket=1, member=creator.member, use=2, buffer=2, size_bytes=12 * GiB)
    (answer,) = world.rules.handle(claim, world.now)
    assert "no room" in answer.failure.message


def test_figure_that_includes_it_makes_its_user_no_larger_a_stranger(world):
    creator, _ = published(world)
    creator.want("small", 2 * MiB)
    gpu = world.uuid(0)
    creator.overhead[gpu] = 256 * MiB
    sample, _ = world.look(gpu)
    sample.processes[0].used_bytes += 5 * GiB
    world.feed(sample)
    status = world.rules.status()
    assert [status.gpus[0].unmanaged_bytes, status.unmanaged[0].used_bytes] == [256 * MiB] * 2
    assert sorted(world.rules.mapped_buffers(creator.identity, gpu).values()) == [2 * MiB, 5 * GiB]
    assert world.rules.least_context_bytes(gpu) == 0

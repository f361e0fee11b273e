"""Kubernetes claims as jobs. A user named like "claim-a" is whoever comes through that claim's folder."""

import random

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.config import Config, parse_config
from gpuquota.quota.errors import ConfigError
from gpuquota.quota.rules import instructions as do
from support import GiB, MiB
from support.model.process import Process
from support.model.world import World

CONTEXT = 256 * MiB
GPU0, GPU1 = World.uuid(0), World.uuid(1)


def claim(world, uid, limits, namespace="team", is_in_use=False, user="root", **options):
    """The replies so far, and those to come."""
    limits = limits if isinstance(limits, dict) else {GPU0: limits}
    pod = uid.replace("claim", "pod")
    return world.send(say.Claim(uid, namespace, f"{pod}-gpu", pod, limits, options, is_in_use), user)


def container(world, uid, index=0, **variables):
    process = Process(world, uid, **{"job": uid, "limit": "4GiB", "job_limit": "4GiB"} | variables)
    assert process.context(index) is True, process.heard
    return process


def held(world):
    return [each.uid for each in world.ask(say.GetClaims(), "root").claims]


def test_containers_share_their_claim_whatever_their_variables_say():
    world = World()
    (reserved,) = claim(world, "claim-a", 4 * GiB)
    assert (reserved.job.name, reserved.job.user, world.claim_folders) == (
        "team/pod-a",
        "ns:team",
        {"claim-a"},
    )
    first, second = container(world, "claim-a"), container(world, "claim-a", limit="16GiB", job="another")
    assert "have no effect" in "".join(second.heard) and not first.heard
    assert first.alloc(3 * GiB) is True and second.alloc(GiB - 2 * CONTEXT) is True
    assert second.alloc(2 * MiB) is False
    assert "Give the pod a claim of 5Gi or more." in second.heard[-1]
    assert world.only_job().pids == [first.identity.pid, second.identity.pid]


def test_claim_is_kept_between_containers_and_leaves_nothing_afterwards():
    world = World()
    claim(world, "claim-a", 4 * GiB)
    container(world, "claim-a").kill()
    world.advance(60)
    assert (world.available(), held(world)) == (12 * GiB, ["claim-a"])
    for _ in range(2):
        assert world.ask(say.Unclaim("claim-a"), "root") == say.Done()
    assert (world.available(), held(world), world.claim_folders) == (16 * GiB, [], set())
    assert not world.rules.ledger.users and not [
        key for key in world.store if key.startswith(("user", "job"))
    ]
    assert [(job.name, job.user) for job in world.history] == [("team/pod-a", "ns:team")]


def test_outside_process_cannot_join_with_the_claims_token():
    world = World()
    claim(world, "claim-a", 4 * GiB)
    world.job("4GiB", user="root", job="claim-a")
    assert sorted(job.name for job in world.status().jobs) == ["team/pod-a", "train"]


def test_claim_keeps_its_place_while_an_outside_job_has_the_room():
    world = World()
    outside = world.job("10GiB")
    (waiting,) = claim(world, "claim-a", 8 * GiB, wait="0")
    assert 'held by job "train" (user0) 10.0 GiB' in waiting.message and not world.claim_folders
    world.restart()
    world.reconnect()
    outside.kill()
    world.advance(2)
    assert world.only_job().state == "running"
    assert claim(world, "claim-a", 8 * GiB)[-1].job.id == world.only_job().id
    assert world.claim_folders == {"claim-a"}


def test_namespace_has_its_own_quota_and_none_of_the_users_defaults():
    config = """
        [defaults]
        quota = "1GiB"
        request = "512MiB"
        allocator = "direct"
        [namespaces.team]
        quota = "6GiB"
    """
    world = World(config=config)
    assert claim(world, "claim-a", 4 * GiB)[0].job.gpus[0].request_bytes == 4 * GiB
    process = container(world, "claim-a")
    assert world.rules.ledger.members[process.member].allocator == "direct"
    process.kill()
    assert claim(world, "claim-b", 8 * GiB, namespace="other")[0].job.state == "running"
    assert "namespace team has a quota of 6.0 GiB" in claim(world, "claim-c", 7 * GiB)[0].message
    replies = claim(world, "claim-d", 3 * GiB)
    assert "namespace team has 4.0 GiB of a 6.0 GiB quota in use" in replies[0].message
    (quota,) = world.ask(say.GetQuota(), "claim-d").user.quotas
    assert (quota.name, quota.quota_bytes, quota.used_bytes) == ("ns:team", 6 * GiB, 4 * GiB)
    seen_by = {user: world.ask(say.GetQuota(), user).user.quotas[1:] for user in ("root", "user0")}
    assert seen_by == {
        "root": [say.QuotaStatus("namespace", "team", 6 * GiB, 4 * GiB, 4 * GiB, 0, 0)],
        "user0": [],
    }
    world.send(say.Unclaim("claim-a"), "root")
    assert replies[-1].job.state == "running"


def test_config_names_a_namespace_that_cannot_exist():
    with pytest.raises(ConfigError, match=r'config.toml:1: namespaces.Team_A: "Team_A" is not the name of a'):
        parse_config(b'[namespaces.Team_A]\nquota = "1GiB"')


def test_claim_has_its_own_size_on_each_gpu_also_after_a_restart():
    world = World(cards=(16 * GiB,) * 3)
    claim(world, "claim-a", {GPU1: 2 * GiB, GPU0: 6 * GiB})
    world.restart()
    assert world.claim_folders == {"claim-a"}
    sizes = [(each.index, each.limit_bytes, each.request_bytes) for each in world.only_job().gpus]
    assert sizes == [(1, 2 * GiB, 2 * GiB), (0, 6 * GiB, 6 * GiB)]
    process = container(world, "claim-a", index=1)
    assert process.alloc(2 * GiB, 1) is False
    assert process.context(0) is True and process.alloc(5 * GiB, 0) is True
    assert process.context(2) is False and "GPU 2 is not in this pod's claim" in process.heard[-1]
    world.send(say.Resize("team/pod-a", request="1GiB"), "root")
    assert "has its claim's limits and a request of 1GiB" in world.events[-1].message
    resized = world.ask(say.Resize("team/pod-a", "8GiB"), "root").job
    assert [each.limit_bytes for each in resized.gpus] == [8 * GiB] * 2


@pytest.mark.parametrize("is_parked", [False, True])
def test_pod_gets_back_a_card_that_one_broker_lacked(is_parked):
    world = World(cards=(16 * GiB,) * 2)
    claim(world, "claim-a", {GPU0: 8 * GiB, GPU1: 8 * GiB}, park_after="1h")
    process = container(world, "claim-a")
    if is_parked:
        world.send(say.Park("team/pod-a"), "root")
    size_bytes = world.sizes.pop(GPU1)
    world.restart()
    world.sizes[GPU1] = size_bytes
    world.restart()
    world.reconnect()
    assert world.send(say.Wake("team/pod-a"), "root")[-1].job.state == "running"
    assert world.available(1) == 8 * GiB and process.context(1) is True


def test_shared_claim_goes_by_the_pod_that_has_it_now():
    world = World()
    job_id = claim(world, "claim-a", 4 * GiB)[0].job.id
    assert not world.ask(say.GetClaims(), "root").claims[0].has_processes
    container(world, "claim-a")
    job = world.ask(say.Claim("claim-a", "team", "gpu", "second", {GPU0: 4 * GiB}), "root").job
    assert (job.id, job.name) == (job_id, "team/second")
    assert world.ask(say.GetClaims(), "root").claims[0].has_processes
    assert world.ask(say.Stop("team/second"), "root").message.endswith("--namespace team second")
    assert "park_after in its claim" in world.ask(say.Park("team/second"), "root").message


def test_only_a_claim_can_have_a_size_for_each_gpu():
    request = say.Reserve("token", "train", "1GiB", options={"card_limits": f"{GPU0}=8GiB"})
    assert '"card_limits"' in World().ask(request).message


def test_pod_with_a_lower_request_borrows_the_rest():
    world = World()
    claim(world, "claim-a", 8 * GiB, request="2Gi")
    process = container(world, "claim-a")
    world.job("12GiB")
    assert process.alloc(3 * GiB) is True and process.alloc(2 * GiB) is False
    assert "give its claim the parameter request: 6GiB" in process.heard[-1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"user": "user0"}, "only root and the config's admins"),
        ({"uid": "../claim"}, "is not the UID of a claim"),
        ({"namespace": "a/b"}, "is not the name of a namespace"),
        ({"limits": {}}, "at least one GPU"),
        ({"limits": 0}, "some memory on each"),
        ({"limits": {GPU0: GiB, GPU1: GiB}}, f'does not serve "{GPU1}"'),
        ({"limits": 17 * GiB}, "can never fit"),
        ({"request": "5GiB"}, "above the limit"),
        ({"request": "lots"}, "the claim's parameter request: "),
        ({"limit": "8GiB"}, "The limit is the memory that the claim requests"),
        ({"colour": "red"}, 'no parameter "colour". It can set request, '),
        ({"spill": "peer:1GiB"}, "only to the host"),
    ],
)
def test_bad_claim_is_refused_with_its_cause_and_leaves_nothing(changes, cause):
    world = World()
    (failure,) = claim(world, **{"uid": "claim-a", "limits": 4 * GiB} | changes)
    assert cause in failure.message
    assert not (world.status().jobs or world.rules.ledger.users or world.claim_folders)


def test_pod_sees_and_touches_only_its_own_job_and_cannot_grow():
    world = World(config='admins = ["ns:team", "team"]')
    other = claim(world, "claim-b", 4 * GiB)[0].job.id
    own = claim(world, "claim-a", 4 * GiB)[0].job.id
    world.stranger(GiB)
    status = world.status("claim-a")
    assert ([job.id for job in status.jobs], status.unmanaged) == ([own], [])
    assert world.ask(say.GetUsage(), "claim-a").job.id == own
    assert "guaranteed" in world.ask(say.Why("team/pod-a"), "claim-a").lines[0]
    for kind in (say.Why, say.Reclaim, say.Park, say.Wake):
        assert {world.ask(kind(name), "claim-a").error for name in (other, "team/pod-b")} == {"NoSuchJob"}
    for body in (
        *(say.Stop(other), say.Stop(own), say.Resize(own, "8GiB"), say.Release("claim-a"), say.GetRunning()),
        *(say.Reserve("token", "more", "1GiB"), say.Unclaim("claim-b"), say.Prioritize(own, "high")),
    ):
        assert "cannot be done in a pod" in world.ask(body, "claim-a").message
    buffers = Process(world, "claim-a", role="buffers", job="claim-a")
    assert buffers.context() is False and "cannot be done in a pod" in buffers.heard[-1]


def test_container_with_two_claims_gets_no_gpu():
    world = World()
    claim(world, "claim-a", 4 * GiB)
    process = Process(world, "claim-a", job="claim-a", many_claims=1)
    assert process.context() is False and "several claims" in process.heard[-1]


def test_process_of_a_pod_that_has_shed_the_shim_is_charged_to_it():
    world = World()
    claim(world, "claim-a", 4 * GiB)
    world.stranger(3 * GiB, user="claim-a")
    status = world.status()
    assert (status.jobs[0].gpus[0].used_bytes, status.unmanaged) == (3 * GiB, [])


def test_stop_points_to_kubectl_unless_the_claim_has_no_process():
    world = World()
    claim(world, "claim-a", 4 * GiB)
    process = container(world, "claim-a")
    assert "kubectl delete pod --namespace team pod-a" in world.ask(say.Stop("team/pod-a"), "root").message
    process.kill()
    assert world.ask(say.Stop("team/pod-a"), "root").remaining == []
    assert [(order.processes, order.token) for order in world.terminations] == [((), None)]
    late = Process(world, "claim-a", job="claim-a")
    assert late.context() is False and "claim has been released" in late.heard[-1]


def test_idle_policy_tells_a_pod_and_does_not_stop_it():
    world = World(config='[idle]\nafter = "1m"\naction = "stop"')
    claim(world, "claim-a", 4 * GiB)
    process = container(world, "claim-a")
    process.busy = False
    for _ in range(3):
        world.advance(61)
    assert "with no GPU work" in process.heard[-1] and not world.terminations


def test_idle_pod_is_parked_for_an_outside_job():
    world = World()
    claim(world, "claim-a", 12 * GiB, park_after="1m")
    container(world, "claim-a").alloc(8 * GiB)
    assert world.send(say.Park("team/pod-a"), "claim-a")[-1].job.state == "parked"
    world.job("12GiB", 8 * GiB)
    assert claim(world, "claim-a", 12 * GiB, park_after="1m")[0].job.state == "parked"


@pytest.mark.parametrize("is_unclaimed", [True, False])
def test_claim_that_is_allocated_anew_is_a_new_job_beside_what_is_left_of_the_old(is_unclaimed):
    world = World(cards=(16 * GiB,) * 2)
    claim(world, "claim-a", 4 * GiB)
    old = container(world, "claim-a")
    if is_unclaimed:
        world.send(say.Unclaim("claim-a"), "root")
    claim(world, "claim-a", {GPU1: 6 * GiB})
    assert old.alloc(4 * GiB) is False
    world.restart()
    assert container(world, "claim-a", index=1).alloc(5 * GiB, 1) is True
    old.kill()
    world.advance(2)
    assert [each.limit_bytes for each in world.only_job().gpus] == [6 * GiB]


@pytest.mark.parametrize("hold", ["true", "false"])
def test_running_pod_gets_its_claim_back_after_a_lost_store_without_waiting_for_itself(hold):
    world = World()
    claim(world, "claim-a", 12 * GiB, hold=hold)
    process = container(world, "claim-a")
    process.alloc(10 * GiB)
    world.restart(lose_store=True)
    assert not (held(world) or world.claim_folders)
    limits = {GPU0: 12 * GiB, GPU1: GiB}  # and a card has gone meanwhile
    assert claim(world, "claim-a", limits, is_in_use=True, hold=hold)[-1].job.state == "running"
    world.reconnect()
    world.advance(2)
    assert process.alloc(2 * GiB - CONTEXT) is True and process.alloc(2 * MiB) is False
    assert world.available() == 4 * GiB


def test_kubernetes_is_offered_what_the_config_leaves_of_each_healthy_card():
    config = 'headroom = "1GiB"\n[reservations.chat]\nuser = "user0"\ndevice = 0\nrequest = "3GiB"'
    world = World(cards=(16 * GiB,) * 3, config=config, traits={2: ["mig"]})
    world.job("2GiB", name="chat")
    world.job("5GiB", index=1)
    assert [gpu.claimable_bytes for gpu in world.status().gpus] == [12 * GiB, 15 * GiB, 0]


@pytest.mark.parametrize("traits", [[], ["integrated"]])
def test_claim_of_all_that_was_offered_fits_after_a_reboot(traits):
    world = World(config=Config(), traits={0: traits})
    world.job("2GiB").kill()
    (gpu,) = world.status().gpus
    world.restart(lose_store=True)
    assert gpu.capacity_bytes > world.status().gpus[0].capacity_bytes or traits
    assert claim(world, "claim-a", gpu.claimable_bytes)[0].job.state == "running"


@pytest.mark.parametrize("seed", range(10))
def test_invariants_hold_while_claims_come_and_go_among_outside_jobs(seed):
    chance = random.Random(seed)
    world = World(cards=(16 * GiB,) * 2, config='[namespaces.team]\nquota = "20GiB"')
    uids = [f"claim-{letter}" for letter in "abcd"]
    admitted = []
    world.witnesses.append(lambda *turn: admitted.extend(s for s in turn[2] if type(s) is do.OpenClaimFolder))
    for _ in range(80):
        uid, size_bytes = chance.choice(uids), chance.choice((2, 6, 10)) * GiB
        process = chance.choice([each for each in world.processes if each.can_call] or [None])
        match chance.randrange(9):
            case 0 | 1:
                claim(
                    world, uid, dict.fromkeys(chance.sample((GPU0, GPU1), chance.randint(1, 2)), size_bytes)
                )
            case 2:
                world.send(chance.choice((say.Unclaim(uid), say.Stop(f"team/pod-{uid[-1]}"))), "root")
            case 3 if uid in world.claim_folders:
                Process(world, uid, job=uid).context(chance.randrange(2))
            case 4:
                world.process(f"{size_bytes}B").context(chance.randrange(2))
            case 5 if process and process.contexts[GPU0]:
                process.alloc(size_bytes // 2)
            case 6 if process:
                process.kill()
            case 7:
                world.restart()
                world.reconnect()
            case _:
                world.advance(1)
    for uid in uids:
        world.send(say.Unclaim(uid), "root")
    for process in [each for each in world.processes if each.alive]:
        process.kill()
    world.advance(5)
    assert admitted and not (world.status().jobs or world.claim_folders)

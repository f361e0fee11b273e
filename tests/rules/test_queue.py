"""Who is admitted, where, and in what order."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.process import WAITING


def admitted(*runners):
    return [runner.admitted for runner in runners]


def test_waiting_job_is_told_for_what_and_behind_whom(world):
    running = world.job("10GiB", name="running")
    first, second = world.run("12GiB", name="first"), world.process("10GiB", name="second")
    assert second.context() == WAITING
    assert second.heard == [
        'gpuquota: job "second" is waiting for 10.0 GiB on GPU 0: GPU 0 has 6.0 GiB available '
        '(held by job "running" (user0) 10.0 GiB); it is behind job "first" (user0).\n'
        "          For more: gpuquota why 3"
    ]
    assert "number 2 of 2" in world.ask(say.Why("second")).lines[1]
    status = world.only_job("first")
    assert (status.state, status.gpus[0].request_bytes) == ("waiting", 12 * GiB)
    world.advance(601)
    assert len(second.heard) == 2

    running.kill()
    assert (first.admitted, second.result) == (True, WAITING)
    assert first.release().record.waited_seconds == pytest.approx(601, 0.001)
    assert second.result is True


def test_user_with_less_recent_use_goes_first_and_old_use_is_forgotten(world):
    for pause_seconds, expected in [(0, [False, True]), (300_000, [True, False])]:
        heavy = world.run("16GiB", user="user1")
        world.advance(600)
        heavy.release()
        world.advance(pause_seconds)
        light = world.run("16GiB", user="user2")
        world.advance(10)
        light.release()
        blocker = world.run("16GiB")
        waiting = [world.run("16GiB", user=user) for user in ("user1", "user2")]
        blocker.release()
        assert admitted(*waiting) == expected
        for runner in waiting:
            runner.release()


def test_users_take_turns_when_room_for_several_comes_at_once(world):
    blocker = world.run("16GiB")
    waiting = [world.run("4GiB", user=user) for user in ["user1"] * 4 + ["user2"] * 4]
    blocker.release()
    assert admitted(*waiting) == [True, True, False, False] * 2


def test_small_jobs_fill_a_gap_freely_where_they_cannot_delay_the_large_one(world):
    blocker, large = world.run("10GiB"), world.run("12GiB")
    for _ in range(10):
        small = world.run("4GiB")
        assert small.admitted
        small.release()
    small = world.run("4GiB")
    blocker.release()
    assert admitted(large, small) == [True, True]


def test_only_three_jobs_may_delay_a_whole_card_job(world):
    blocker, whole = world.run("2GiB"), world.run("16GiB")
    stream = [world.run("2GiB") for _ in range(5)]
    assert admitted(*stream) == [True, True, True, False, False]
    for runner in (blocker, *stream[:3]):
        runner.release()
    assert admitted(whole, *stream[3:]) == [True, False, False]


def test_heavy_users_job_is_overtaken_sixteen_times_and_no_more(make_world):
    world = make_world([16 * GiB] * 2)
    world.run("16GiB", user="user1")
    running = world.run("9GiB", user="user2")
    heavy = world.run("16GiB", user="user1")
    for _ in range(17):
        assert running.admitted and not heavy.admitted
        following = world.run("9GiB", user="user2")
        running.release()
        running = following
    assert heavy.admitted


def overtake(world, times, user="user3"):
    """By jobs that are too small to delay anyone."""
    for _ in range(times):
        small = world.run("512MiB", user=user)
        assert small.admitted
        small.release()


def test_second_overdue_job_is_delayed_by_three_and_no_more(world):
    world.run("9GiB")
    first, second = world.run("8GiB", user="user1"), world.run("15GiB", user="user2")
    overtake(world, 16)
    late = [world.run("1536MiB", user="user3") for _ in range(4)]  # all would fit beside the first
    assert admitted(first, second, *late) == [False, False, True, True, True, False]


def test_overdue_job_that_waits_for_its_own_quota_keeps_no_other_user_off_the_card(make_world):
    world = make_world(config='[users.user1]\nquota = "12GiB"')
    world.run("2GiB", user="user1")
    large = world.run("12GiB", user="user1")
    overtake(world, 16)
    assert admitted(large, *(world.run("3GiB") for _ in range(4))) == [False, True, True, True, True]


def test_job_that_waits_for_an_unmanaged_process_keeps_nobody_out(world):
    stranger = world.stranger(10 * GiB)
    large = world.run("8GiB")
    assert "6.0 GiB available (held by unmanaged processes 10.0 GiB)" in large.replies[0].message
    small = [world.run("1GiB") for _ in range(6)]
    assert all(admitted(*small))
    stranger.kill()
    world.advance(1)
    assert large.admitted


@pytest.mark.parametrize(
    ("fields", "error", "expected"),
    [
        ({"limit": "20GiB"}, "DeviceFull", "20GiB can never fit: GPU 0 has 16.0 GiB"),
        ({"request": "5GiB"}, "InvalidValue", "above the limit"),
        ({"gpus": 3}, "DeviceFull", "this machine has 2"),
        ({"gpus": 0}, "InvalidValue", "at least 1"),
        ({"gpus": 2, "visible": "1,7,0"}, "DeviceFull", "CUDA_VISIBLE_DEVICES leaves 1"),
        ({"visible": ""}, "DeviceFull", "CUDA_VISIBLE_DEVICES leaves 0"),
        ({"gpus": 2, "devices": ["0"]}, "DeviceFull", "devices named"),
        ({"devices": ["GPU-"]}, "InvalidValue", "there is no GPU"),
        ({"devices": ["0", "00"]}, "InvalidValue", "named twice"),
        ({"devices": ["0"], "visible": "1"}, "InvalidValue", "not in CUDA_VISIBLE_DEVICES"),
        ({"limit": None}, "InvalidValue", "needs a limit"),
        ({"name": " "}, "InvalidValue", "name"),
        ({"wait_seconds": -1}, "InvalidValue", "cannot wait"),
        ({"allocator": "fast"}, "InvalidValue", "auto, pool or direct"),
        ({"scope": "all"}, "InvalidValue", "tree or process"),
        ({"spill": "disk:1G"}, "InvalidValue", "not a place to spill to"),
    ],
)
def test_what_can_never_be_served_is_refused_at_once(make_world, fields, error, expected):
    world = make_world([16 * GiB, 8 * GiB])
    failure = world.run(**{"limit": "4GiB"} | fields).final
    assert failure.error == error and expected in failure.message
    assert world.rules.idle and not world.events


def test_machine_with_no_gpu(make_world):
    assert "no GPU" in make_world([]).run("1GiB").final.message


def test_wait_is_bounded_and_can_be_left(world):
    world.run("16GiB")
    assert world.run("1GiB", wait_seconds=0).final.error == "DeviceFull"
    bounded, patient, interrupted = (
        world.process("1GiB", wait="30s", name="bounded"),
        world.run("1GiB"),
        world.process("1GiB"),
    )
    assert bounded.context() == interrupted.context() == WAITING
    world.advance(29)
    assert bounded.result == WAITING
    world.advance(2)
    assert bounded.result is False and "could not have 1.0 GiB on GPU 0 within 30s" in bounded.heard[-1]
    assert "could not have" in world.ask(say.Why("bounded")).lines[1]
    patient.release()
    interrupted.hang_up()
    assert "waiting" not in [job.state for job in world.status().jobs]


def test_several_gpus_are_given_all_or_none(make_world):
    world = make_world([16 * GiB] * 3)
    first, second = world.run("12GiB", gpus=2), world.run("12GiB", gpus=2, name="second")
    assert [gpu.granted_bytes for gpu in world.status().gpus] == [12 * GiB, 12 * GiB, 0]
    assert "on each of 2 of GPUs 0, 1, 2" in second.replies[0].message
    assert len(world.ask(say.Why("second")).lines) == 4
    first.release()
    assert len(second.indexes) == 2


def test_job_with_one_gpu_is_refused_a_second_that_is_full(make_world):
    world = make_world([16 * GiB] * 3)
    job, _ = world.job("12GiB"), world.job("12GiB", index=1)
    assert job.context(1) is False
    assert "It holds GPU 0" in job.heard[0] and "gpuquota run --gpus 2" in job.heard[0]
    assert job.context(2) is True


def test_packing_keeps_whole_cards_free_and_honours_the_choice_of_devices(make_world):
    world = make_world([16 * GiB] * 4, config='[defaults]\nplacement = "pack"')
    assert world.run("6GiB", devices=["1"]).indexes == [1]
    assert world.run("12GiB", visible="GPU-0002").indexes == [2]
    assert [world.run("4GiB").indexes for _ in range(2)] == [[2], [1]]
    assert world.run("1GiB", devices=["3", "GPU-0001aaaa"]).indexes == [3, 1]
    assert world.run("max").indexes == [0]


def test_four_quarters_fit_under_the_default_headroom(make_world):
    world = make_world(config="# headroom is left at its default", reserved_bytes=308 * MiB)
    assert world.available() == (16384 - 308 - 576 - 256) * MiB
    for _ in range(4):
        world.job("25%")
    assert world.status().gpus[0].capacity_bytes == (16384 - 308 - 256 - 256) * MiB


def test_max_requests_what_is_available_within_the_quota(make_world):
    world = make_world(config='[users.user1]\nquota = "5GiB"')
    world.run("4GiB")
    shares = [world.run("max", user=user).final.job.gpus[0] for user in ("user1", "user2")]
    assert [(share.limit_bytes, share.request_bytes) for share in shares] == [
        (16 * GiB, 5 * GiB),
        (16 * GiB, 7 * GiB),
    ]
    assert not world.run("max").admitted


def test_quotas_span_jobs_and_gpus(make_world):
    config = '[defaults]\nquota = "10GiB"\n[users.user1]\nquota = "12GiB"\n[groups.students]\nquota = "12GiB"'
    world = make_world([16 * GiB] * 3, config)
    assert world.run("6GiB", gpus=2).final.error == "QuotaExceeded"
    assert world.run("6GiB", gpus=2, user="user1").admitted
    first, second = world.run("8GiB", user="user2"), world.run("8GiB", user="user3")
    assert "group students has 8.0 GiB of a 12.0 GiB quota in use" in second.replies[0].message
    assert world.run("8GiB", user="user2", wait_seconds=0).final.error == "QuotaExceeded"
    assert admitted(*(world.run("1GiB", user="user2" if n % 2 else "user3") for n in range(4))) == [
        True
    ] * 3 + [False]
    first.release()
    assert second.admitted


def test_percentage_goes_to_the_smaller_card_if_only_that_is_within_the_quota(make_world):
    world = make_world([16 * GiB, 8 * GiB], '[users.user1]\nquota = "5GiB"')
    world.run("1GiB", devices=["0"])
    assert world.run("50%", user="user1").indexes == [1]


def test_reservation_keeps_a_servers_place_between_its_runs(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user1"\ndevice = 0\nrequest = "10GiB"')
    assert "reservations for other jobs leave 6.0 GiB" in world.run("8GiB", name="chat").final.message
    world.run("1GiB")
    waiting = world.run("6GiB")
    assert "reservations 10.0 GiB" in waiting.replies[0].message
    for _ in range(5):
        world.job("10GiB", 9 * GiB, user="user1", name="chat").kill()
    assert world.available() == 5 * GiB and not waiting.admitted


def test_new_config_binds_waiting_jobs_and_leaves_promises_alone(world):
    job, waiting = world.job("12GiB", user="user1", name="chat"), world.run("8GiB")
    world.process("1GiB").open()
    world.configure("""
        [defaults]
        quota = "4GiB"
        [reservations]
        chat = {user = "user1", device = 0, request = "13GiB"}
        lost = {user = "user1", device = 5, request = "1GiB"}
    """)
    assert "can never fit" in waiting.final.message
    assert job.alloc(11 * GiB) and world.available() == 3 * GiB
    assert world.logs == ['reservation "lost" has no effect: there is no GPU "5"']
    world.restart()
    assert world.rules.config.default_quota_bytes == 4 * GiB


def test_hung_nvml_delays_an_admission_and_a_status_by_a_second(world):
    world.nvml_hangs = True
    runner, replies = world.run("1GiB"), world.send(say.GetStatus())
    assert not (runner.admitted or replies)
    world.advance(1.01)
    assert runner.admitted and replies


def test_nobody_is_admitted_to_a_lost_card_and_its_jobs_run_on(world):
    job = world.job("4GiB")
    world.job("4GiB", GiB, name="dead").kill(pinned=True)
    world.nvml_hangs = True
    runner = world.run("1GiB")
    world.feed(on.SampleFailed(world.uuid(0), "GPU is lost"))
    world.flush()
    assert "cannot be read (GPU is lost)" in runner.replies[0].message
    assert job.alloc(GiB) and world.rules.spare_bytes(world.uuid(0)) == 0
    assert [job.name for job in world.status().jobs] == ["train", "run"]
    world.nvml_hangs = False
    world.advance(1)
    assert runner.admitted


def test_holder_lives_in_spare_memory_and_leaves_for_a_job(make_world):
    world = make_world(config='headroom = "100MiB"')
    world.run("4GiB")
    assert world.rules.spare_bytes(world.uuid(0)) == 12 * GiB
    world.start_holder(256 * MiB)
    assert world.available() == 12 * GiB - 100 * MiB
    runner = world.run("12188MiB", wait_seconds=0)
    assert runner.replies == [runner.final] and runner.admitted and not world.holders


def test_reserved_place_is_not_guarded_against_its_owner(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user1"\ndevice = 0\nrequest = "2GiB"')
    world.run("2GiB")
    overdue = world.run("13GiB")
    for _ in range(16):
        world.run("1GiB").release()
    assert admitted(overdue, *(world.run("2GiB") for _ in range(4))) == [False, True, True, True, False]
    assert world.run("2GiB", user="user1", name="chat").admitted


def test_long_line_is_served_in_order_and_its_end_still_times_out(world):
    running = world.run("16GiB")
    line = [world.run("16GiB") for _ in range(35)]
    last = world.run("1GiB", wait_seconds=5)
    world.advance(6)
    assert last.final.error == "DeviceFull"
    for following in line:
        running.release()
        assert following.admitted
        running = following


def test_job_keeps_its_place_when_one_of_its_waiting_processes_dies(world):
    blocker, first = world.job("16GiB"), world.process("4GiB")
    doomed, last = first.child(), first.child()
    assert first.context() == doomed.context() == last.context() == WAITING
    doomed.kill()
    blocker.kill()
    assert (first.result, last.result) == (True, True)


def test_overdue_job_keeps_its_users_quota_while_it_waits_for_a_card(make_world):
    world = make_world([16 * GiB] * 2, '[users.user1]\nquota = "16GiB"')
    blocker, large = world.run("8GiB", devices=["0"]), world.run("12GiB", user="user1", devices=["0"])
    for _ in range(16):
        world.run("1GiB", user="user2", devices=["0"]).release()
    own = [world.run("1GiB", user="user1", devices=["1"]) for _ in range(5)]
    assert admitted(*own) == [True, True, True, False, False]
    blocker.release()
    assert large.admitted


def test_job_whose_processes_wait_for_two_cards_waits_on_when_one_of_them_dies(make_world):
    world = make_world([16 * GiB] * 2)
    for _ in range(2):
        world.run("16GiB")
    root = world.process("4GiB")
    worker = root.child()
    assert (root.context(0), worker.context(1)) == (WAITING, WAITING)
    worker.kill()
    job = world.only_job("train")
    assert job.state == "waiting" and "on GPU 0" in job.reason

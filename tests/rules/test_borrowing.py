"""Between request and limit: borrowing, giving back, resizing and holding."""

import pytest

from gpuquota.quota import messages as say
from support import GiB, MiB
from support.model.process import WAITING


def gives_back(process, size):
    process.on_pressure = lambda: size in process.blocks[process.world.uuid(0)] and process.free(size)


def test_job_borrows_only_what_is_promised_to_nobody_and_is_told_so(world):
    owner, borrower = world.job("10GiB", name="owner"), world.job("14GiB", request="2GiB")
    assert borrower.free_bytes() == 6 * GiB - 256 * MiB
    assert borrower.alloc(borrower.free_bytes()) and borrower.alloc(1) is False
    assert borrower.denial.card_full
    assert 'cannot borrow more: GPU 0 has 0 MiB available (held by job "owner"' in borrower.heard[0]
    assert owner.alloc(10 * GiB - 256 * MiB)


def test_unspent_borrowed_credit_goes_to_a_new_job_without_a_word(world):
    borrower = world.job("16GiB", 3 * GiB, request="1GiB")
    borrower.stopped = True
    assert world.run("12GiB").admitted and "pressure" not in world.kinds()


def test_borrower_gives_way_to_a_waiting_job(world):
    borrower = world.job("14GiB", GiB, 11 * GiB, request="2GiB")
    waiting = world.run("8GiB")
    assert borrower.pressures == [10 * GiB + 256 * MiB] and borrower.free_bytes() == 0
    world.advance(0.5)
    borrower.free(11 * GiB)
    world.advance(0.11)
    assert waiting.admitted
    assert borrower.free_bytes() == 8 * GiB - 1280 * MiB


def test_deaf_borrower_keeps_what_it_has_but_an_old_shim_cannot_take_it_again(world):
    borrower = world.job("14GiB", GiB, 11 * GiB, request="2GiB")
    borrower.can_wait = False
    waiting = world.run("8GiB")
    borrower.free(GiB)
    assert borrower.alloc(GiB) is False and "another job waits for this GPU" in borrower.heard[0]
    world.advance(130)
    assert len(borrower.pressures) == 3 and not waiting.admitted
    waiting.release()
    assert borrower.alloc(GiB)


@pytest.mark.parametrize("yields", [True, False])
def test_call_waits_two_seconds_for_another_borrower(world, yields):
    runner = world.run("14GiB", request="1GiB")
    first = runner.start()
    assert first.context() and first.alloc(12 * GiB)
    if yields:
        gives_back(first, 12 * GiB)
    second = world.job("14GiB", request="1GiB")
    second.alloc(8 * GiB)
    world.advance(1.9)
    assert second.result == (True if yields else WAITING)
    world.advance(0.2)
    assert second.result is yields
    assert runner.replies[-1].kind == "pressure" and len(first.pressures) == 1


def test_borrowing_stays_within_the_quota_and_gives_way_to_the_same_users_job(make_world):
    world = make_world([16 * GiB] * 2, '[defaults]\nquota = "8GiB"')
    borrower, other = world.job("16GiB", 5 * GiB, request="1GiB"), world.job("8GiB", request="1GiB", index=1)
    world.advance(1)
    assert borrower.free_bytes() == 1792 * MiB
    assert borrower.alloc(2 * GiB) is False and "quota in use" in borrower.heard[0]
    assert not borrower.denial.card_full
    assert other.alloc(4 * GiB, 1) == WAITING and borrower.pressures
    world.advance(3)
    waiting = world.run("4GiB")
    assert borrower.alloc(MiB) is False and "waits for the quota of user user0" in borrower.heard[1]
    borrower.free(5 * GiB)
    world.advance(0.2)
    assert waiting.admitted


def test_borrower_is_asked_back_when_an_unmanaged_process_endangers_a_promise(world):
    world.job("8GiB")
    borrower = world.job("8GiB", 6 * GiB, request="1GiB")
    world.start_holder(256 * MiB)
    world.stranger(4 * GiB)
    world.advance(1)
    assert borrower.pressures and not world.holders


def test_borrower_can_have_the_holders_room(world):
    borrower = world.job("16GiB", request="1GiB")
    world.start_holder(256 * MiB)
    assert borrower.alloc(borrower.free_bytes()) and world.card_free_bytes(world.uuid(0)) == 0


def test_reclaim_reports_what_came_back(world):
    job, deaf = world.job("8GiB", GiB, 4 * GiB), world.job("2GiB", name="deaf")
    gives_back(job, 4 * GiB)
    replies = world.send(say.Reclaim("train")), world.send(say.Reclaim("deaf"))
    world.advance(0.6)
    assert replies == ([say.Reclaimed("1", 5376 * MiB, 1280 * MiB)], [])
    world.advance(2)
    assert replies[1] == [say.Reclaimed("2", 256 * MiB, 256 * MiB)] and deaf.pressures


def test_resize_up_and_down_again_and_again(world):
    job = world.job("4GiB", 2 * GiB)
    for _ in range(3):
        assert world.ask(say.Resize("train", "8GiB")).job.gpus[0].request_bytes == 8 * GiB
        assert job.alloc(5 * GiB)
        world.ask(say.Resize("train", "1GiB"))
        assert (job.free_bytes(), job.alloc(1)) == (0, False)
        job.free(5 * GiB)
        assert job.alloc(MiB) is False
        assert world.available() == 16 * GiB - 2304 * MiB
        world.advance(1)
    assert len(job.pressures) == 3 and world.kinds().count("resized") == 6


def test_neither_process_of_a_shrunk_job_can_spend_what_it_frees(world):
    job = world.job("8GiB", 3 * GiB)
    sibling = job.child()
    assert sibling.context() and sibling.alloc(3 * GiB)
    world.ask(say.Resize("train", "4GiB"))
    job.free(3 * GiB)
    assert (job.alloc(GiB), job.alloc(512 * MiB)) == (False, True)


@pytest.mark.parametrize(
    ("limit", "request_size", "expected"),
    [
        ("8GiB", None, (8, 2)),
        ("1GiB", None, (1, 1)),
        (None, "3GiB", (4, 3)),
        ("max", "max", (16, 9)),
        (None, None, "nothing to change"),
        (None, "5GiB", "above the limit"),
        ("17GiB", None, "can never fit"),
        ("11GiB", "11GiB", "of a 10.0 GiB quota"),
        ("10GiB", "10GiB", "7.0 GiB available"),
    ],
)
def test_resize_keeps_the_request_if_it_can_and_takes_nobodys_promise(
    make_world, limit, request_size, expected
):
    world = make_world(config='[defaults]\nquota = "10GiB"')
    world.job("4GiB", request="2GiB")
    world.run("7GiB", user="user1")
    reply = world.ask(say.Resize("train", limit, request_size))
    if isinstance(expected, str):
        assert expected in reply.message
        expected = (4, 2)
    share = world.only_job("train").gpus[0]
    assert (share.limit_bytes / GiB, share.request_bytes / GiB) == expected


def test_resize_does_not_jump_the_queue_but_lets_a_waiting_job_shrink_to_fit(world):
    world.job("8GiB")
    waiting = world.run("12GiB")
    assert "another job waits" in world.ask(say.Resize("train", "9GiB")).message
    world.ask(say.Resize("run", "8GiB"))
    assert waiting.admitted


def test_resized_limit_outlasts_a_gap_between_a_jobs_processes(world):
    root = world.process("4GiB")
    first = root.child()
    first.open()
    assert "can never fit" in world.ask(say.Resize("train", "20GiB")).message
    world.ask(say.Resize("train", "2GiB"))
    first.kill()
    second = root.child()
    assert second.context() and second.free_bytes() == 1792 * MiB


def test_held_request_is_out_of_an_unmanaged_neighbours_reach(world):
    gpu = world.uuid(0)
    runner = world.run("8GiB", hold=True)
    assert runner.final.job.gpus[0].held_bytes == world.used_bytes(gpu) == 8 * GiB
    world.stranger(8 * GiB)
    job = runner.start()
    assert job.context() and job.alloc(GiB) and job.alloc(7 * GiB - 256 * MiB)
    job.free(GiB)
    world.advance(1)
    assert world.card_free_bytes(gpu) == 0
    world.restart()
    world.reconnect()
    assert world.card_free_bytes(gpu) == 0


def test_hold_that_falls_short_is_reported_and_retried(world):
    world.nvml_hangs = True
    stranger = world.stranger(12 * GiB)
    runner = world.run("8GiB", hold=True)
    world.advance(1.01)
    assert "only 4.0 GiB of 8.0 GiB could be held" in runner.replies[0].message and runner.admitted
    stranger.kill()
    world.nvml_hangs = False
    world.advance(2)
    assert world.used_bytes(world.uuid(0)) == 8 * GiB


def test_job_gets_all_of_a_hold_that_fell_short(world):
    world.nvml_hangs = True
    world.stranger(12 * GiB)
    runner = world.run("8GiB", hold=True)
    world.advance(1.01)
    world.nvml_hangs = False
    world.advance(5)
    job = runner.start()
    assert job.context() and job.alloc(GiB)
    world.advance(5)
    assert job.alloc(3 * GiB - 256 * MiB) and world.card_free_bytes(world.uuid(0)) == 0


def test_hung_holder_keeps_an_answer_back_for_ten_seconds(world):
    world.holder_hangs = True
    runner, gone = world.run("8GiB", hold=True), world.run("1GiB", hold=True)
    gone.kill()
    world.advance(9)
    assert not runner.admitted
    world.advance(2)
    assert runner.admitted


def test_borrower_is_asked_once_for_a_burst_of_calls(make_world):
    world = make_world(config='[defaults]\nquota = "64GiB"')
    first = world.job("14GiB", 12 * GiB, request="1GiB")
    others = [world.job("14GiB", request="1GiB") for _ in range(2)]
    assert [other.alloc(8 * GiB) for other in others] == [WAITING] * 2
    assert len(first.pressures) == 1


def test_reclaim_passes_over_a_process_that_cannot_hear_and_a_gpu_that_is_not_held(make_world):
    world = make_world([16 * GiB] * 2)
    job = world.job("4GiB", GiB)
    job.open(1)
    job.hang_up()
    replies = world.send(say.Reclaim("train"))
    world.advance(3)
    assert replies == [say.Reclaimed("1", 1280 * MiB, 1280 * MiB)] and not job.pressures


def test_users_other_borrower_is_not_asked_where_that_could_not_be_enough(make_world):
    world = make_world([16 * GiB] * 2, '[defaults]\nquota = "8GiB"')
    small, job = world.job("4GiB", 2 * GiB, request="1GiB"), world.job("16GiB", request="1GiB", index=1)
    assert job.alloc(9 * GiB, 1) is False and not small.pressures

"""A job whose broker has gone: what it can still do, how long it waits, and what it says."""

import signal

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

LIMIT = 4 * GiB


def start_without_python(start, parent=None, **variables):
    """A job that cannot start a broker itself, like one whose broker is another user's."""
    job = start(parent, context=False, **variables)
    job.execute("os.environ.pop('GPUQUOTA_PYTHON', None)")
    return job


def kill(broker):
    broker.kill()
    broker.wait()


def test_job_lives_on_its_credit_and_slabs_and_the_next_broker_learns_of_it(box, start, allocator):
    broker = box.serve()
    job = start_without_python(start, limit=LIMIT, allocator=allocator, wait="0")
    job.open_context()
    kept, dropped = job.alloc(20 * MiB), job.alloc(2 * GiB)
    job.write(kept, b"kept")
    kill(broker)

    job.free(dropped)
    job.alloc(20 * MiB)
    job.alloc(3 * GiB)
    assert job.stderr == ""
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert "no broker is running" in job.stderr
    free_bytes = job.mem_info()[0]

    box.serve()
    wait_for_value(box.job_bytes, box.about(LIMIT - free_bytes))
    assert box.used_bytes() == box.about(LIMIT - free_bytes)
    assert job.read(kept, 4) == b"kept"
    job.alloc(free_bytes - box.slack_bytes)


def test_call_and_new_worker_wait_for_the_next_broker_saying_why_but_a_new_job_fails(box, start):
    broker = box.serve()
    job = start_without_python(start, limit=LIMIT, allocator="direct")
    worker = start_without_python(start, job)
    job.open_context()
    kill(broker)

    job.send("out", "cuCtxCreate_v2", 0, 0)
    worker.send("try_open")
    wait_until(lambda: job.stderr.count("waits for a broker") == 2)
    newcomer = start_without_python(start, limit=GiB)
    assert newcomer.try_open() != SUCCESS
    assert "gpuquota serve" in newcomer.stderr
    assert not job.answered() and not worker.answered()

    box.serve()
    assert (job.receive()[0], worker.receive()) == (SUCCESS, SUCCESS), job.stderr
    assert box.job_bytes() == box.about(3 * box.context_bytes)


def test_wait_is_bounded_by_the_variable_and_borrowing_by_itself(box, start):
    broker = box.serve()
    hasty = start_without_python(start, limit=LIMIT, wait="0.3s")
    worker = start_without_python(start, hasty)
    borrower = start_without_python(start, limit=LIMIT, request=GiB, allocator="direct")
    hasty.open_context()
    borrower.open_context()
    kill(broker)

    borrower.send("try_alloc", 2 * GiB)
    assert hasty.out("cuCtxCreate_v2", 0, 0)[0] == OUT_OF_MEMORY
    assert worker.try_open() != SUCCESS
    assert hasty.stderr.count("for up to 0.3 s") == 2
    assert borrower.receive()[0] == OUT_OF_MEMORY
    assert "for up to 5 s" in borrower.stderr


def test_job_starts_its_own_broker_again_only_when_it_needs_one(box, start, allocator):
    broker = box.serve()
    job = start(limit=LIMIT, allocator=allocator, wait="0")
    job.alloc(2 * GiB)
    kill(broker)
    job.alloc(GiB)
    assert box.status()["broker"] is None

    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert "refused" in job.stderr and "no broker" not in job.stderr
    assert box.job_bytes() == box.about(box.context_bytes + 3 * GiB)


@pytest.mark.slow
def test_stopped_broker_holds_up_one_slab_and_no_block_after_it(box, start):
    broker = box.serve()
    job = start(limit=LIMIT, allocator="pool")
    first = job.alloc(GiB)
    broker.send_signal(signal.SIGSTOP)
    job.alloc(GiB)
    job.free(first)
    job.alloc(1536 * MiB)
    broker.send_signal(signal.SIGCONT)
    wait_for_value(box.job_bytes, box.context_bytes + 2560 * MiB)
    wait_until(lambda: box.used_bytes() <= 2 * box.context_bytes + 2560 * MiB, "the late slab has gone back")


def test_broker_that_cannot_be_started_is_explained_once(box, start):
    job = start(limit=LIMIT, context=False)
    job.execute("os.environ['GPUQUOTA_PYTHON'] = '/no/such\\x1b[2Jpython'")
    assert job.try_open() != SUCCESS and job.try_open() != SUCCESS
    assert job.stderr.count("gpuquota:") == 1 and "/no/such?[2Jpython" in job.stderr

"""`Job.allocate`: memory that the broker owns. The witness is the card's own count."""

import shutil
from pathlib import Path

import psutil
import pytest

import gpuquota
from support import GiB, MiB, wait_for_value, wait_until


def buffer_bytes(box, contexts=1):
    """What the card holds beside the programs' contexts and the broker's."""
    return box.used_bytes() - contexts * box.context_bytes - box.status()["gpus"][0]["broker_bytes"]


@pytest.fixture
def owner(program):
    puppet = program(context=True)
    puppet.execute("job = client.reserve('4GiB', name='api')")
    return puppet


def test_buffers_fill_the_limit_exactly_and_go_back_to_the_card(box, program, allocator):
    owner = program(context=True)
    owner.execute("job = client.reserve('4GiB', allocator=allocator)", allocator=allocator)
    owner.execute("first, second = job.allocate('3GiB'), job.allocate(GiB)")
    last = owner.evaluate("first.ptr + first.nbytes - 4")
    owner.write(last, b"last")
    owner.write(owner.evaluate("second.ptr"), b"next")
    assert owner.read(last, 4) == b"last"
    assert owner.evaluate("job.usage().used_bytes") == 4 * GiB
    assert box.job_bytes(field="pooled_bytes") == (4 * GiB if allocator == "pool" else 0)
    wait_for_value(lambda: buffer_bytes(box), box.about(4 * GiB))
    wait_for_value(lambda: box.status()["gpus"][0]["unmanaged_bytes"], box.about(box.context_bytes))

    error = owner.failure("job.allocate('2MiB')")
    assert isinstance(error, gpuquota.QuotaExceeded)
    assert (error.requested_bytes, error.used_bytes, error.limit_bytes) == (2 * MiB, 4 * GiB, 4 * GiB)

    owner.execute("first.free(); first.free()")
    assert owner.evaluate("job.usage().used_bytes") == GiB
    assert "freed" in str(owner.failure("first.ptr"))
    owner.execute("with job.allocate('1GiB') as third: assert job.usage().used_bytes == 2 * GiB")
    owner.execute("del second")
    assert owner.evaluate("job.usage().used_bytes") == 0
    wait_for_value(lambda: buffer_bytes(box), box.about(0))

    owner.execute("left = job.allocate('1GiB'); job.close(); assert left.is_freed")
    wait_for_value(lambda: buffer_bytes(box), box.about(0))
    wait_for_value(lambda: box.status()["jobs"], [])


@pytest.mark.simulated
@pytest.mark.slow
def test_the_broker_owns_a_buffer_of_any_size(box, program):
    owner = program()  # with no context of its own yet
    owner.execute("job = client.reserve('6GiB'); small, huge = job.allocate(1), job.allocate('5GiB')")
    assert box.machine.process_bytes()[owner.pid] == box.context_bytes
    assert box.machine.imported_bytes()[owner.pid] >= 5 * GiB
    owner.open_context()
    end = owner.evaluate("huge.ptr + 5 * GiB - 3")
    owner.write(end, b"end")
    assert owner.read(end, 3) == b"end"
    for size in ("0", "-1", "1.5", "'1024'", "'25%'", "1, gpu=1", "1, stream='default'"):
        assert isinstance(owner.failure(f"job.allocate({size})"), gpuquota.InvalidValue)
    owner.kill()
    wait_for_value(lambda: buffer_bytes(box, contexts=0), 0)


def test_memory_freed_on_one_stream_is_reused_only_after_its_work(owner):
    owner.execute("""
        first, second = new_stream(), new_stream()
        anchor = job.allocate(512)  # keeps the slab
        old = job.allocate(4096, stream=first)
        address = old.ptr
        write_later(address, b"stale", first)
        old.free(stream=first)
        new = job.allocate(4096, stream=second)
        write_later(new.ptr, b"fresh", second)
        must("cuStreamSynchronize", second)
        must("cuStreamSynchronize", first)
    """)
    assert owner.evaluate("new.ptr == address")
    assert owner.evaluate("read(new.ptr, 5)") == b"fresh"

    owner.execute("""
        write_later(address, b"stale", first)
        del new  # no stream is named, so it waits for them all
        newer = job.allocate(4096)
        write(newer.ptr, b"newer")
        must("cuStreamSynchronize", first)
    """)
    assert owner.evaluate("newer.ptr == address and read(address, 5)") == b"newer"


@pytest.mark.slow
def test_a_slab_freed_on_a_stream_goes_back_with_no_further_call(box, owner):
    owner.execute("""
        from cuda.bindings import driver as cuda
        stream = cuda.cuStreamCreate(1)[1]
        for _ in range(3):  # each fits only when the last has gone
            buffer = job.allocate("3GiB", stream=stream)
            write_later(buffer.ptr, b"work", int(stream))
            buffer.free(stream=stream)
    """)
    wait_for_value(box.job_bytes, 0)
    wait_for_value(lambda: buffer_bytes(box), 0)


def test_exports_describe_the_buffer_and_keep_its_memory(owner):
    owner.execute("stream = new_stream(); buffer = job.allocate(64 * MiB - 1, stream)")
    pointer, stream = owner.evaluate("buffer.ptr, stream")
    assert owner.evaluate("buffer.__cuda_array_interface__") == {
        "version": 3,
        "shape": (64 * MiB - 1,),
        "typestr": "|u1",
        "strides": None,
        "data": (pointer, False),
        "stream": stream,
    }
    assert owner.evaluate("buffer.__dlpack_device__()") == (2, 0)
    assert isinstance(owner.failure("buffer.__dlpack__(copy=True)"), BufferError)
    assert isinstance(owner.failure("pickle.dumps(buffer)"), TypeError)
    owner.execute("capsules = [buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))]; buffer.free()")
    assert owner.evaluate("[repr(each).split('\"')[1] for each in capsules]") == [
        "dltensor",
        "dltensor_versioned",
    ]
    for expected in (64 * MiB, 0):
        owner.execute("del capsules[0]")
        assert owner.evaluate("job.usage().used_bytes") == expected


@pytest.mark.slow
def test_threads_never_get_overlapping_buffers(box, owner):
    owner.execute("""
        import random
        from concurrent.futures import ThreadPoolExecutor
        def churn(seed):
            open_context()
            chance, live, stream = random.Random(seed), [], new_stream()
            for step in range(60):
                buffer = job.allocate(chance.choice([16, 5000, 3 * MiB, 40 * MiB]), stream)
                must("cuStreamSynchronize", stream)
                mark = bytes([seed, step]) * 4
                for address in (buffer.ptr, buffer.ptr + buffer.nbytes - 8):
                    write(address, mark)
                live.append((buffer, mark))
                if len(live) > 6:
                    buffer, mark = live.pop(chance.randrange(len(live)))
                    assert read(buffer.ptr, 8) == read(buffer.ptr + buffer.nbytes - 8, 8) == mark
                    buffer.free(chance.choice([None, stream]))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    """)
    wait_for_value(box.job_bytes, 0)
    wait_for_value(lambda: buffer_bytes(box), 0)


@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_buffers_alone(owner):
    owner.execute("buffer = job.allocate('1GiB'); write(buffer.ptr, b'mine')")
    child = owner.child("fork", context=False)
    assert "parent process" in str(child.failure("buffer.ptr"))
    child.execute("buffer.free(); client.close(); del buffer")
    child.exit()
    assert owner.evaluate("read(buffer.ptr, 4), job.usage().used_bytes") == (b"mine", GiB)


@pytest.mark.slow
def test_buffers_stay_charged_and_intact_when_the_broker_dies(box, program):
    broker = box.serve()
    owner = program(context=True)
    owner.execute("job = client.reserve('4GiB'); kept = job.allocate('3GiB'); write(kept.ptr, b'kept')")
    broker.end()
    box.serve()
    wait_for_value(box.job_bytes, 3 * GiB)
    assert owner.evaluate("read(kept.ptr, 4)") == b"kept"
    assert isinstance(owner.failure("job.allocate('2GiB')"), gpuquota.QuotaExceeded)
    owner.execute("more = job.allocate('1GiB'); kept.free()")
    wait_for_value(box.job_bytes, GiB)
    wait_for_value(lambda: buffer_bytes(box), GiB)


@pytest.mark.machine(switches={"pool_ipc": "refused"})
@pytest.mark.slow
def test_a_card_without_pools_still_gives_buffers(box, owner):
    owner.execute("buffer = job.allocate(3 * MiB); write(buffer.ptr, b'here')")
    assert owner.evaluate("read(buffer.ptr, 4), job.usage().used_bytes") == (b"here", 4 * MiB)
    assert box.machine.process_bytes()[owner.pid] == box.context_bytes + 4 * MiB


@pytest.mark.simulated
def test_a_job_reaches_its_request_on_a_card_with_no_room_for_the_holder(box, program):
    owner = program(context=True)
    owner.execute("job = client.reserve(16 * GiB - 256 * MiB); buffer = job.allocate(16 * GiB - 256 * MiB)")
    assert box.used_bytes() == 16 * GiB
    owner.execute("buffer.free()")
    box.puppet()  # unmanaged, so no promise binds it
    assert isinstance(owner.failure("job.allocate(16 * GiB - 256 * MiB)"), gpuquota.DeviceFull)
    assert owner.evaluate("job.usage().used_bytes") == 0


@pytest.mark.simulated
@pytest.mark.slow
def test_buffers_outlive_the_holder_and_a_lost_store(box, program):
    broker = box.serve()
    owner = program(context=True)
    owner.execute("job = client.reserve('4GiB', name='api'); kept = job.allocate('2GiB')")
    owner.execute("write(kept.ptr, b'kept')")
    for holder in psutil.Process(broker.pid).children():
        holder.kill()
    owner.execute("more = job.allocate('1GiB')")

    broker.end()
    for path in Path(box.env()["GPUQUOTA_STATE_DIR"]).iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    box.serve()
    assert owner.evaluate("job.usage().limit_bytes") == 4 * GiB
    wait_for_value(lambda: owner.evaluate("job.usage().used_bytes"), 3 * GiB)
    assert isinstance(owner.failure("job.allocate('2GiB')"), gpuquota.QuotaExceeded)
    assert owner.evaluate("read(kept.ptr, 4), job.resize('5GiB').limit_bytes") == (b"kept", 5 * GiB)
    owner.execute("job.close()")
    wait_for_value(lambda: buffer_bytes(box), 0)
    wait_for_value(lambda: box.status()["jobs"], [])


@pytest.mark.simulated
@pytest.mark.slow
def test_a_failed_import_leaks_nothing(box, program):
    owner = program(context=True, GPUQUOTA_SIM_TAG="owner")
    owner.execute("job = client.reserve('4GiB')")
    with box.machine.fail("cuMemPoolImportPointer", tag="owner", times=2):
        owner.execute("job.allocate('3GiB').free()")  # it goes another way
        with box.machine.fail("cuMemMap", result=999, tag="owner", times=2):
            assert "cuMemMap failed" in str(owner.failure("job.allocate('3GiB')"))
    assert owner.evaluate("job.usage().used_bytes") == 0
    wait_for_value(lambda: buffer_bytes(box), 0)


@pytest.mark.simulated
@pytest.mark.slow
def test_a_borrower_is_asked_to_give_back_for_a_waiting_job(box, program):
    borrower = program(context=True)
    borrower.execute("""
        job = client.reserve("14GiB", request="1GiB")
        cache = [job.allocate("4GiB") for _ in range(3)]
        gpuquota.on_pressure(cache.clear)
    """)
    waiting = box.puppet(limit="8GiB", allocator="direct")
    waiting.alloc(7 * GiB)
    wait_until(lambda: borrower.evaluate("job.usage().used_bytes") == 0)
    more_than_it_had = "job.allocate('14GiB')"
    assert isinstance(borrower.failure(more_than_it_had), gpuquota.DeviceFull)
    borrower.send("evaluate", "job.allocate('10GiB').nbytes")
    wait_until(lambda: "is waiting to borrow 10.0 GiB" in borrower.stderr)
    waiting.exit()
    assert borrower.receive() == 10 * GiB


@pytest.mark.machine(gpus=[16 * GiB] * 3)
@pytest.mark.slow
def test_a_buffer_lands_on_the_jobs_gpu_whatever_its_ordinal(box, program):
    owner = program(CUDA_VISIBLE_DEVICES="2,1")
    owner.execute("job = client.reserve('2GiB', device=[1, 2]); buffer = job.allocate('1GiB', gpu=0)")
    assert owner.evaluate("job.gpus, buffer.device") == ((box.machine.uuid(1), box.machine.uuid(2)), 1)
    assert box.machine.imported_bytes(1)[owner.pid] == GiB
    assert box.used_bytes(0) == box.used_bytes(2) == 0


@pytest.mark.slow
def test_a_capped_process_keeps_its_own_job_apart_from_one_that_it_reserves(box, program):
    owner = program(context=True, limit="1GiB", name="own", allocator="direct")
    owner.execute("job = client.reserve('2GiB', name='reserved'); buffer = job.allocate('2GiB')")
    owner.alloc(GiB - box.context_bytes)
    assert (box.job_bytes("own"), box.job_bytes("reserved")) == (GiB, 2 * GiB)
    assert owner.evaluate("gpuquota.usage().name") == "own"
    owner.execute("job.close()")
    wait_for_value(lambda: buffer_bytes(box), GiB - box.context_bytes)

"""What a checkpoint might lose keeps a job from being parked, and the job runs on."""

import pytest

from support import GiB, MiB, wait_until
from support.hooks import equip, pass_descriptor

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

PAGE = 2 * MiB
PEER = "get('cuDevicePrimaryCtxRetain', 1)"

# The reason, how a job comes by it, and how it is rid of it again.
PASSING = [
    ("managed memory", f"it = get('cuMemAllocManaged', {PAGE}, 1)", "free(it)"),
    ("stream-ordered pool", f"it = alloc_async({PAGE})", "free_async(it); sync()"),
    (
        "graph memory",
        f"try_launch(instantiate(graph({PAGE}, -1)[0]))",
        "must('cuDeviceGraphMemTrim', 0)",
    ),
    (
        "exported memory",
        f"it = create({PAGE}, shareable=True); close(export_handle(it))",
        "must('cuMemRelease', it)",
    ),
    ("peer access", f"must('cuCtxEnablePeerAccess', {PEER}, 0)", f"must('cuCtxDisablePeerAccess', {PEER})"),
]
LASTING = [
    ("cuIpc", f"must('cuIpcGetMemHandle', (c_uint64 * 8)(), alloc({PAGE}))"),
    ("host memory", f"create({PAGE}, HOST_NUMA)"),
    ("exported memory", "export_pool(create_pool(shareable=True))"),
    ("peer access", f"map_handle(create({PAGE}, ordinal=1), {PAGE})"),
]


def await_refusal(lot, reason):
    wait_until(lambda: reason in (lot.status()["park_refusal"] or ""), reason)
    assert reason in lot.try_park()


def park_and_wake(lot, job):
    lot.park(job.pid)
    assert lot.is_intact(job)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_job_is_refused_for_as_long_as_it_holds_what_may_be_lost(box, lot):
    job = lot.start()
    job.execute(f"map_handle(create({PAGE}, shareable=True), {PAGE}); get('cuMemAllocHost_v2', {PAGE})")
    for reason, take, give_up in PASSING:
        job.execute(take)
        await_refusal(lot, reason)
        job.execute(give_up)
        park_and_wake(lot, job)

    exporter = equip(box.puppet())
    descriptor = exporter.export_handle(exporter.create(PAGE, shareable=True))
    handle = job.import_handle(pass_descriptor(box, exporter, descriptor, job))
    await_refusal(lot, "imported memory")
    job.must("cuMemRelease", handle)
    park_and_wake(lot, job)

    data = exporter.evaluate(
        f"(must('cuIpcGetMemHandle', it := (c_uint64 * 8)(), alloc({PAGE})), bytes(it))[1]"
    )
    job.execute("class Handle(ctypes.Structure): _fields_ = [('words', c_uint64 * 8)]")
    pointer = job.evaluate("get('cuIpcOpenMemHandle_v2', Handle.from_buffer_copy(data), 1)", data=data)
    await_refusal(lot, "cuIpc")
    job.must("cuIpcCloseMemHandle", pointer)
    park_and_wake(lot, job)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_each_lasting_reason_is_shown_and_the_job_runs_on(box, lot):
    for reason, take in LASTING:
        job = lot.start()
        job.execute(take)
        await_refusal(lot, reason)
        assert lot.is_intact(job)
        job.exit()
        wait_until(lambda: not box.status()["jobs"])
    assert box.machine.checkpoint_counts().locks == 0


@pytest.mark.parametrize(
    ("switch", "value", "reason"),
    [("driver", "no_checkpoint", "no checkpoint calls"), ("loader", "at_init", "two layers")],
)
def test_job_on_a_driver_that_cannot_park_runs_as_usual(box, lot, switch, value, reason):
    box.machine.set(switch, value)
    job = lot.start()
    await_refusal(lot, reason)
    assert lot.is_intact(job)


def test_capture_a_long_call_and_queued_work_each_put_a_park_off(box, lot):
    job = lot.start()
    stream = job.stream()
    job.begin_capture(stream)
    assert "capturing a graph" in lot.try_park()
    job.end_capture(stream)

    for function, call, reason in [
        ("cuMemAlloc_v2", ("alloc", PAGE), "in a CUDA call"),
        ("cuStreamSynchronize", ("sync",), "GPU work under way"),
    ]:
        wait_until(lambda: not lot.status()["park_refusal"])
        with box.machine.block(function, pid=job.pid) as held:
            job.send(*call)
            wait_until(lambda: held.hits)
            assert reason in lot.try_park()
        job.receive()
    park_and_wake(lot, job)

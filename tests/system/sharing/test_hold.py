"""The ballast of --hold gives way to all that its own job takes, on a card that a neighbour has filled."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB
from support.hooks import equip, held

pytestmark = pytest.mark.simulated

REQUEST = 8 * GiB
STACK, HEAP = 0, 2
THREADS = 64 * 2048  # that the simulated card runs at once
LOAD_LIBRARY = ("cuLibraryLoadData", b"image", 0, 0, 0, 0, 0, 0)
LAUNCH = (1, 1, 1, 1, 1, 1, 0, 0, 0, 0)


class Crowded:
    """A job with ballast, and an unmanaged neighbour that takes whatever is free between its calls."""

    def __init__(self, box, context=True):
        self.box = box
        run = ["--limit", f"{REQUEST}B", "--hold", "--allocator", "direct"]
        self.job = equip(box.puppet(run=run, context=context))
        self.neighbour = box.puppet()
        self.fill()

    def fill(self):
        if free_bytes := self.neighbour.mem_info()[0]:
            self.neighbour.alloc(free_bytes)
        assert self.box.used_bytes() == self.box.card_bytes

    def get(self, *call):
        found = self.job.get(*call)
        self.fill()
        return found

    def check_that_nothing_was_lost(self):
        self.fill()
        assert self.job.try_alloc(REQUEST - held(self.box, self.job))[0] == SUCCESS
        assert self.box.job()["denials"] == 0


@pytest.mark.machine(
    switches={"module_bytes": 100 * MiB, "function_bytes": 10 * MiB, "graph_exec_bytes": 40 * MiB}
)
def test_code_limits_and_graphs(box):
    card = Crowded(box)
    image = box.folder / "kernels.ptx"
    image.write_text("image")
    card.get("cuModuleLoad", bytes(image))
    card.get("cuModuleLoadDataEx", b"image", 0, 0, 0)
    card.get("cuModuleLoadFatBinary", b"image")
    card.get("cuModuleGetFunction", card.get("cuModuleLoadData", b"image"), b"kernel")
    card.get("cuLibraryGetModule", card.get(*LOAD_LIBRARY))
    card.get("cuLibraryGetGlobal", 0, card.get(*LOAD_LIBRARY), b"variable")
    for limit in [(HEAP, GiB + 8 * MiB), (STACK, 3072)]:
        card.job.must("cuCtxSetLimit", *limit)
        card.fill()
    for name in ("cuGraphInstantiateWithFlags", "cuGraphInstantiate_v2", "cuGraphInstantiateWithParams"):
        card.job.instantiate(card.job.graph()[0], name)
        card.fill()
    assert card.job.try_launch(card.job.instantiate(card.job.graph(100 * MiB, 50 * MiB)[0])) == SUCCESS
    assert held(box, card.job) >= (256 + 6 * 100 + 10 + 1024 + 256 + 4 * 40 + 150) * MiB
    card.check_that_nothing_was_lost()


@pytest.mark.machine(switches={"kernels": "skip", "function_bytes": 10 * MiB})
def test_first_launch_that_loads_its_kernel_or_grows_the_stack(box):
    card = Crowded(box)
    box.machine.set("launch_stack_bytes", 2048)
    function = card.get("cuModuleGetFunction", card.get("cuModuleLoadData", b"image"), b"kernel")
    assert card.job.call("cuLaunchKernel", function, *LAUNCH) == SUCCESS

    box.machine.set("launch_stack_bytes", 4096)
    library = card.get(*LOAD_LIBRARY)
    assert card.job.call("cuLaunchKernel", card.get("cuLibraryGetKernel", library, b"k"), *LAUNCH) == SUCCESS
    assert held(box, card.job) == (256 + 2 * 18) * MiB + (4096 - 1024) * THREADS

    box.machine.set("launch_stack_bytes", REQUEST // THREADS)  # beyond the request, and never launched
    card.get("cuLibraryGetKernel", library, b"another")
    assert card.job.get("cuCtxGetLimit", STACK) == 4096
    card.check_that_nothing_was_lost()


@pytest.mark.machine(switches={"launch_stack_bytes": 4096})
def test_job_without_ballast_loads_nothing_early_and_makes_a_refused_call_once(box):
    job = box.puppet(run=["--limit", "8GiB"])
    job.get("cuLibraryGetKernel", job.get(*LOAD_LIBRARY), b"kernel")
    job.get("cuModuleGetFunction", job.get("cuModuleLoadData", b"image"), b"kernel")
    assert held(box, job) == (256 + 8) * MiB
    with box.machine.count("cuCtxSetLimit") as tries:
        assert job.call("cuCtxSetLimit", HEAP, 20 * GiB) == OUT_OF_MEMORY
        assert tries.calls == 1


def test_contexts_that_cost_more_than_any_before(box):
    box.puppet(limit="1GiB").exit()
    card = Crowded(box, context=False)
    box.machine.set("context_bytes", 416 * MiB)
    card.job.open_context()
    card.fill()
    card.get("cuCtxCreate_v2", 0, 0)
    card.job.execute("""
        resource = (c_uint64 * 64)()
        must("cuDeviceGetDevResource", 0, resource, 1)
        get("cuGreenCtxCreate", get("cuDevResourceGenerateDesc", resource, 1), 0, 1)
    """)
    assert held(box, card.job) == (2 * 416 + 4) * MiB
    card.check_that_nothing_was_lost()


def test_memory_with_a_size_that_takes_more_than_it_was_granted(box):
    card = Crowded(box)
    job = card.job
    pool = job.keep_everything(job.default_pool())
    blocks = [job.alloc_async(16 * MiB) for _ in range(8)]
    for block in blocks[::2]:
        job.free_async(block)
    job.sync()
    card.fill()
    job.alloc_async(48 * MiB)  # the pool has that much unused, but not in one piece
    assert job.pool_reserved(pool) > 128 * MiB

    for name, call in [
        ("cuMemAlloc_v2", lambda: job.try_alloc(64 * MiB)),
        ("cuMemCreate", lambda: job.try_create(64 * MiB)),
        ("cuArrayCreate_v2", lambda: job.try_array(1024, 1024)),
        ("cuStreamCreate", lambda: job.out("cuStreamCreate", 1)),
    ]:
        with box.machine.fail(name, OUT_OF_MEMORY, pid=job.pid):
            assert call()[0] == SUCCESS, name
    card.check_that_nothing_was_lost()


def test_call_that_no_room_would_satisfy_fails_and_the_ballast_comes_back(box):
    card = Crowded(box)
    assert card.job.call("cuCtxSetLimit", HEAP, REQUEST) == OUT_OF_MEMORY
    card.check_that_nothing_was_lost()


@pytest.mark.machine(switches={"module_bytes": 200 * MiB})
def test_threads_that_need_room_at_once(box):
    card = Crowded(box)
    card.job.execute("""
        from concurrent.futures import ThreadPoolExecutor
        context = get("cuCtxGetCurrent")

        def load(_):
            return call("cuCtxSetCurrent", context) or out("cuModuleLoadData", b"image")[0]
    """)
    assert card.job.evaluate("list(ThreadPoolExecutor(4).map(load, range(12)))") == [SUCCESS] * 12
    card.check_that_nothing_was_lost()

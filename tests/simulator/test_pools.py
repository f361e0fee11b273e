"""Stream-ordered pools, and the awkward rules of sharing them."""

import signal

import pytest

from support import GiB, MiB, wait_for_value
from support.puppet import PuppetError

pytestmark = pytest.mark.simulated
CONTEXT = 256 * MiB
NOWHERE, DEVICE, HOST, HOST_NUMA = range(4)


class Shared:
    """A pool with one allocation, exported by one process and imported by another."""

    def __init__(self, client, hand_over, size=64 * MiB):
        self.exporter, self.importer = client(), client()
        self.pool = self.exporter.make_pool(size)
        self.pointer = self.exporter.cu("cuMemAllocFromPoolAsync", size, self.pool, 0)
        self.descriptor = hand_over(self.exporter, self.exporter.export_pool(self.pool), self.importer)
        self.imported_pool = self.importer.import_pool(self.descriptor)
        self.blob = self.exporter.export_pointer(self.pointer)
        self.imported = self.importer.import_pointer(self.imported_pool, self.blob)

    def exporter_lets_go(self):
        self.exporter.cu("cuMemFree", self.pointer)
        self.exporter.cu("cuMemPoolDestroy", self.pool)

    def importer_lets_go(self):
        self.importer.cu("cuMemFree", self.imported)
        self.importer.cu("cuMemPoolDestroy", self.imported_pool)


@pytest.fixture
def shared(client, hand_over):
    return Shared(client, hand_over)


def test_pool_grows_by_chunks_and_releases_above_its_threshold(box, client):
    job = client()
    pool = job.cu("cuDeviceGetDefaultMemPool", 0)
    pointer = job.cu("cuMemAllocAsync", 32 * MiB + 1, 0)
    assert job.pool_figure(pool, "USED_MEM_CURRENT") == 32 * MiB + 1
    job.cu("cuMemFreeAsync", pointer, 0)
    assert job.cu("cuMemAllocAsync", 64 * MiB, 0) == pointer, "its own stream may reuse it at once"
    job.cu("cuMemFreeAsync", pointer, 0)
    job.cu("cuMemPoolTrimTo", pool, 0)
    assert box.used_bytes() == CONTEXT + 64 * MiB
    job.set_threshold(pool, 32 * MiB)
    job.cu("cuStreamSynchronize", 0)
    assert box.used_bytes() == CONTEXT + 32 * MiB
    job.cu("cuMemAlloc", 16 * GiB - CONTEXT)
    assert job.pool_figure(pool, "RESERVED_MEM_CURRENT") == 0, "a full card makes the pool yield"


def test_shareable_pool_never_shrinks_and_keeps_old_bytes(box, client):
    job = client()
    pool = job.make_pool(MiB)
    assert job.result("cuMemAllocFromPoolAsync", 33 * MiB, pool, 0) == "OUT_OF_MEMORY"
    pointer = job.cu("cuMemAllocFromPoolAsync", 32 * MiB, pool, 0)
    assert job.attempt("export_pointer", pointer) == "INVALID_VALUE", "the pool was never exported"
    assert job.attempt("ipc_handle", pointer) == "INVALID_VALUE"
    assert (job.pointer_attribute("CONTEXT", pointer), job.pointer_attribute("MEMPOOL_HANDLE", pointer)) == (
        0,
        pool,
    )
    job.put(pointer, b"secret")
    job.cu("cuMemFreeAsync", pointer, 0)
    job.cu("cuCtxSynchronize")
    job.cu("cuMemPoolTrimTo", pool, 0)
    assert box.used_bytes() == CONTEXT + 32 * MiB
    pointer = job.cu("cuMemAllocFromPoolAsync", MiB, pool, 0)
    assert job.fetch(pointer, 6) == b"secret"
    job.cu("cuMemPoolDestroy", pool)
    job.cu("cuMemFreeAsync", pointer, 0)
    assert box.used_bytes() == CONTEXT + 32 * MiB
    job.cu("cuCtxSynchronize")
    assert box.used_bytes() == CONTEXT

    assert job.attempt("export_pool", job.cu("cuDeviceGetDefaultMemPool", 0)) == "INVALID_VALUE"
    for setting, outcome in [("refused", "INVALID_VALUE"), ("absent", "NOT_SUPPORTED")]:
        box.machine.set("pool_ipc", setting)
        assert job.attempt("make_pool") == outcome


@pytest.mark.machine(switches={"address_space_bytes": 65 * GiB})
def test_uncapped_pools_use_up_address_space_with_the_card_empty(client):
    job = client()
    pools = [job.make_pool(), job.make_pool(), job.make_pool(2 * MiB)]
    assert job.attempt("make_pool", 2 * MiB) == "OUT_OF_MEMORY"
    job.cu("cuMemPoolDestroy", pools[0])
    graph = job.cu("cuGraphCreate", 0)
    job.add_allocation(graph, MiB)
    assert job.attempt("make_pool", 2 * MiB) == "OUT_OF_MEMORY", "graph memory takes as much as a pool"


def test_importer_can_only_use_what_the_exporter_has_made(shared, hand_over):
    exporter, importer = shared.exporter, shared.importer
    assert importer.attempt("put", shared.imported, b"early") == "ILLEGAL_ADDRESS"
    assert "before the exporter had waited" in importer.stderr
    exporter.cu("cuStreamSynchronize", 0)
    importer.put(shared.imported + 40 * MiB, b"hello")
    assert exporter.fetch(shared.pointer + 40 * MiB, 5) == b"hello"

    assert importer.result("cuMemAllocFromPoolAsync", MiB, shared.imported_pool, 0) == "INVALID_VALUE"
    assert importer.result("cuDeviceSetMemPool", 0, shared.imported_pool) == "INVALID_VALUE"
    assert importer.attempt("export_pool", shared.imported_pool) == "INVALID_VALUE"
    assert importer.attempt("import_pool", 0) == "INVALID_VALUE"
    other = importer.import_pool(hand_over(exporter, exporter.export_pool(exporter.make_pool(MiB)), importer))
    assert importer.attempt("import_pointer", other, shared.blob) == "INVALID_VALUE"

    assert importer.import_pool(shared.descriptor) == shared.imported_pool
    assert importer.import_pointer(shared.imported_pool, shared.blob) == shared.imported
    assert [importer.result("cuMemFree", shared.imported) for _ in range(2)] == ["SUCCESS", "INVALID_VALUE"]
    importer.import_pointer(shared.imported_pool, shared.blob)
    exporter.cu("cuMemFree", shared.pointer)
    assert importer.attempt("fetch", shared.imported, 1) == "ILLEGAL_ADDRESS"


def test_memory_stays_until_exporter_importer_and_descriptor_have_let_go(box, shared):
    shared.exporter.put(shared.pointer, b"lasts")
    assert box.machine.imported_bytes() == {shared.importer.pid: 64 * MiB}
    shared.exporter.kill()
    wait_for_value(box.machine.process_bytes, {shared.importer.pid: CONTEXT + 64 * MiB})
    assert shared.importer.fetch(shared.imported, 5) == b"lasts"
    shared.importer_lets_go()
    assert (box.used_bytes(), box.machine.process_bytes()) == (
        CONTEXT + 64 * MiB,
        {shared.importer.pid: CONTEXT},
    )
    shared.importer.close(shared.descriptor)
    assert box.used_bytes() == CONTEXT


@pytest.mark.machine(switches={"importer_survives_exporter": False})
def test_switch_makes_pool_memory_die_with_its_exporter(box, shared):
    shared.exporter.put(shared.pointer, b"lost")
    shared.exporter.kill()
    wait_for_value(box.used_bytes, CONTEXT)
    assert shared.importer.attempt("fetch", shared.imported, 4) == "ILLEGAL_ADDRESS"


@pytest.mark.parametrize("releases", [True, False])
def test_killed_importer_pins_the_pool_only_if_switched_to(box, shared, releases):
    box.machine.set("killed_importer_releases", releases)
    shared.importer.kill()
    shared.exporter_lets_go()
    wait_for_value(box.used_bytes, CONTEXT + (0 if releases else 64 * MiB))
    shared.exporter.kill()
    wait_for_value(box.used_bytes, 0)


@pytest.mark.parametrize("releases", [True, False])
@pytest.mark.machine(switches={"import_keeps_descriptor": False})  # or the child's copy would keep the pool
def test_import_freed_under_a_forked_child_stays_only_if_switched_to(box, shared, releases):
    box.machine.set("free_under_fork_releases", releases)
    shared.importer.close(shared.descriptor)
    shared.importer.child("fork", context=False)
    shared.importer_lets_go()
    shared.exporter_lets_go()
    assert box.used_bytes() == 2 * CONTEXT + (0 if releases else 64 * MiB)


def test_importing_over_128_chunks_fails_and_over_164_crashes(box, client, hand_over):
    exporter, importer = client(), client()

    def attempt(*sizes):
        pool = exporter.make_pool(sum(sizes))
        pointers = [exporter.cu("cuMemAllocFromPoolAsync", size, pool, 0) for size in sizes]
        descriptor = hand_over(exporter, exporter.export_pool(pool), importer)
        return importer.attempt(
            "import_pointer", importer.import_pool(descriptor), exporter.export_pointer(pointers[-1])
        )

    assert attempt(4 * GiB) == "SUCCESS"
    assert attempt(MiB, 4 * GiB) == "UNKNOWN", "a start off the boundary adds a chunk"
    assert "129 chunks" in importer.stderr
    box.machine.set("pool_chunk_bytes", 2 * MiB)
    box.machine.set("large_import", "works")
    assert attempt(330 * MiB) == "SUCCESS"
    box.machine.set("large_import", "breaks")
    with pytest.raises(PuppetError):
        attempt(330 * MiB)
    assert importer.process.wait() == -signal.SIGSEGV


@pytest.mark.machine(gpus=[GiB, GiB])
def test_pool_memory_ignores_peer_access_and_has_its_own(client):
    job = client()
    home, block, pool = job.cu("cuCtxGetCurrent"), job.cu("cuMemAlloc", MiB), job.make_pool(MiB)
    pooled = job.cu("cuMemAllocFromPoolAsync", MiB, pool, 0)
    job.open_context(1)
    assert job.result("cuMemsetD8", block, 1, 4) == "INVALID_VALUE"
    job.cu("cuCtxEnablePeerAccess", home, 0)
    job.cu("cuMemsetD8", block, 1, 4)
    assert job.result("cuMemcpyDtoD", pooled, block, 4) == "INVALID_VALUE"
    job.allow_pool(pool, 1)
    job.cu("cuMemcpyDtoD", pooled, block, 4)
    assert job.fetch(pooled, 4) == b"\1\1\1\1"


def test_threads_that_share_pools_at_once_are_refused(client):
    job = client()
    job.execute("""
        import threading

        def race(pool):
            outcomes = set()

            def export():
                descriptor = c_int()
                while len(outcomes) < 2:
                    outcome = call("cuMemPoolExportToShareableHandle", byref(descriptor), pool, 1, 0)
                    outcomes.add(outcome)
                    outcome or os.close(descriptor.value)

            threads = [threading.Thread(target=export) for _ in range(2)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            return outcomes
    """)
    assert job.race(job.make_pool(MiB)) == {0, 401}
    assert "two threads shared pools at once" in job.stderr


@pytest.mark.parametrize("kind", [HOST, HOST_NUMA])
def test_host_pool_is_touched_by_the_host_and_by_copies_but_filled_only_with_access(box, client, kind):
    job = client()
    pool, block = job.make_pool(shared=False, kind=kind), job.cu("cuMemAlloc", 2 * MiB)
    pointer = job.cu("cuMemAllocFromPoolAsync", MiB, pool, 0)
    job.poke(pointer, b"there")
    job.cu("cuMemcpy", block, pointer, 5)
    assert job.fetch(block, 5) == b"there"
    job.put(block, b"back")
    job.cu("cuMemcpy", pointer, block, 4)
    assert job.peek(pointer, 5) == b"backe"
    assert job.result("cuMemsetD8", pointer, 0, 1) == "INVALID_VALUE"
    job.allow_pool(pool, 0)
    job.cu("cuMemsetD8", pointer, ord("r"), 1)
    assert (job.peek(pointer, 4), box.used_bytes()) == (b"rack", CONTEXT + 2 * MiB)


@pytest.mark.parametrize("kind", [NOWHERE, DEVICE, HOST])
@pytest.mark.machine(switches={"fresh_memory": "garbage"})
def test_managed_pool_counts_on_the_card_and_not_in_nvml(box, client, kind):
    job = client()
    assert job.attempt("make_pool", kind=kind, managed=True) == "INVALID_VALUE", "it cannot be shared"
    assert job.attempt("make_pool", GiB, False, kind, managed=True) == "INVALID_VALUE", "nor capped"
    pool, default = job.make_pool(0, False, kind, True), job.managed_pool_call("cuMemGetMemPool", kind)
    assert job.result("cuDeviceSetMemPool", 0, pool) == "INVALID_VALUE"
    job.managed_pool_call("cuMemSetMemPool", kind, pool)
    assert job.managed_pool_call("cuMemGetMemPool", kind) == pool != default

    pointer = job.cu("cuMemAllocFromPoolAsync", 40 * MiB, pool, 0)
    job.poke(pointer, b"both")
    job.cu("cuMemsetD8", pointer, ord("m"), 1)
    assert job.fetch(pointer, 4) == job.peek(pointer, 4) == b"moth"
    assert job.pointer_attribute("IS_MANAGED", pointer)
    assert (box.used_bytes(), job.nvml_processes()) == (CONTEXT + 64 * MiB, {job.pid: CONTEXT})

    job.cu("cuMemFree", pointer)
    job.cu("cuMemPoolDestroy", pool)
    assert (box.used_bytes(), job.nvml_processes()) == (CONTEXT, {job.pid: CONTEXT})
    assert job.managed_pool_call("cuMemGetMemPool", kind) == default

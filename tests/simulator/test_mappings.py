"""Virtual memory management, cuIpc, and memory on the host."""

import pytest

from support import GiB, MiB, wait_for_value

pytestmark = pytest.mark.simulated
CONTEXT = 256 * MiB
PAGE = 2 * MiB
HOST_NUMA = 3


def test_physical_memory_lives_while_it_has_a_handle_or_a_mapping(box, client):
    job = client()
    start = job.cu("cuMemAddressReserve", 1024 * GiB, 0, 0, 0)
    assert job.attempt("create", PAGE + 1) == "INVALID_VALUE"
    handles = [job.create(2 * PAGE), job.create(PAGE)]
    assert job.result("cuMemMap", start, PAGE, PAGE, handles[0], 0) == "NOT_SUPPORTED"
    job.cu("cuMemMap", start, 2 * PAGE, 0, handles[0], 0)
    job.cu("cuMemMap", start + 2 * PAGE, PAGE, 0, handles[1], 0)
    assert job.attempt("put", start, b"x") == "INVALID_VALUE", "no access has been set"
    job.allow(start, 3 * PAGE)
    job.put(start + 2 * PAGE - 3, b"across")
    assert job.fetch(job.map_all(handles[1], PAGE), 3) == b"oss"
    assert job.attempt("ipc_handle", start) == "INVALID_VALUE"

    job.cu("cuMemRelease", handles[0])
    assert job.result("cuMemUnmap", start, PAGE) == "INVALID_VALUE"
    assert job.result("cuMemAddressFree", start, 1024 * GiB) == "INVALID_VALUE"
    assert box.used_bytes() == CONTEXT + 3 * PAGE
    job.cu("cuMemUnmap", start, 3 * PAGE)
    assert box.used_bytes() == CONTEXT + PAGE


def test_array_keeps_the_physical_memory_that_it_is_bound_to(box, client):
    job = client()
    array = job.bind_new_array(PAGE)
    job.cu("cuMemcpyHtoA", array, 4, b"bound", 5)
    assert job.result("cuMemcpyHtoA", array, 60, b"beyond", 6) == "INVALID_VALUE"
    assert box.used_bytes() == CONTEXT + PAGE
    job.cu("cuArrayDestroy", array)
    assert box.used_bytes() == CONTEXT


def test_exporter_needs_no_context_and_its_memory_outlives_it(box, client, hand_over):
    exporter, importer = client(context=False), client()
    exporter.cu("cuInit", 0)
    handle = exporter.create(5 * GiB)
    assert exporter.evaluate("os.get_inheritable(export_handle(h))", h=handle) is False
    box.machine.set("exported_fd_cloexec", False)
    assert exporter.evaluate("os.get_inheritable(export_handle(h))", h=handle) is True
    descriptor = hand_over(exporter, exporter.export_handle(handle), importer)
    exporter.kill()
    assert box.used_bytes() == CONTEXT + 5 * GiB
    handle = importer.import_handle(descriptor)
    importer.close(descriptor)
    pointer = importer.map_all(handle, 5 * GiB)
    assert importer.attempt("export_handle", handle) == "INVALID_VALUE"
    importer.cu("cuMemRelease", handle)
    importer.put(pointer + 5 * GiB - 3, b"end")
    assert importer.fetch(pointer + 5 * GiB - 3, 3) == b"end"
    importer.cu("cuMemUnmap", pointer, 5 * GiB)
    wait_for_value(box.used_bytes, CONTEXT)


def test_ipc_handle_opens_a_block_in_another_process_only(box, client):
    owner, guest = client(), client()
    owner.cu("cuMemAlloc", 1000)
    block = owner.cu("cuMemAlloc", 1000)
    owner.put(block, b"before")
    handle = owner.ipc_handle(block)
    assert owner.attempt("ipc_open", handle) == "INVALID_CONTEXT"
    opened = guest.ipc_open(handle)
    assert guest.ipc_open(handle) == opened
    assert (guest.fetch(opened, 6), box.used_bytes()) == (b"before", 2 * CONTEXT + PAGE)
    assert guest.result("cuMemFree", opened) == "INVALID_VALUE"
    assert guest.attempt("ipc_open", bytes(64)) == "INVALID_VALUE"
    owner.cu("cuDevicePrimaryCtxRelease", 0)
    guest.cu("cuIpcCloseMemHandle", opened)
    assert box.machine.process_bytes() == {guest.pid: CONTEXT + PAGE}
    guest.cu("cuIpcCloseMemHandle", opened)
    assert box.used_bytes() == CONTEXT


@pytest.mark.machine(gpus=[GiB, GiB])
def test_card_reaches_host_memory_and_a_peers(box, client):
    job = client()
    pinned = job.cu("cuMemHostAlloc", 4 * GiB, 2)
    job.cu("cuMemsetD8", job.cu("cuMemHostGetDevicePointer", pinned, 0), 5, 2)
    assert job.peek(pinned, 3) == b"\5\5\0"

    mapped = job.map_all(job.create(4 * GiB, HOST_NUMA), 4 * GiB)
    job.put(mapped, b"card")
    job.allow(mapped, 4 * GiB, HOST_NUMA)
    job.poke(mapped + 4, b"host")
    assert job.peek(mapped, 8) == job.fetch(mapped, 8) == b"cardhost"

    job.put(job.map_all(job.create(PAGE, index=1), PAGE), b"peer")
    assert [box.used_bytes(0), box.used_bytes(1)] == [CONTEXT, PAGE]
    box.machine.set("peer_access", False)
    assert job.cu("cuDeviceCanAccessPeer", 0, 1) == 0
    assert job.attempt("map_all", job.create(PAGE, index=1), PAGE) == "INVALID_DEVICE"

"""Whatever one client sends, or fails to read, the others are served as before."""

import contextlib
import ctypes
import random
import resource
import socket

import psutil
import pytest

from gpuquota.quota import wire
from gpuquota.quota.wire import Kind
from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.raw import raw_control, raw_shim, status, used_by_name

pytestmark = pytest.mark.simulated


@pytest.fixture
def broker(box):
    broker = box.serve()
    yield broker
    assert broker.poll() is None and "internal error" not in broker.stderr_text, broker.stderr_text


def test_both_protocols_refuse_another_version_and_malformed_messages(box, broker):
    reply = raw_shim(box).ask(Kind.HELLO, version=2, id=7)
    assert (reply.kind, reply.frame.id) == (Kind.REFUSED, 7) and "version 2" in reply.text
    assert "8192 bytes" in raw_shim(box).ask(Kind.HELLO, b"name=" + b"x" * 9000).text
    assert "HELLO" in raw_shim(box).ask(Kind.CREDIT, size=1).text
    shim = raw_shim(box)
    shim.socket.send(b"\1\0\1")
    assert "3 bytes" in shim.receive().text and shim.receive() is None
    shim = raw_shim(box).join(limit="1GiB")
    assert "kind 99" in shim.ask(99).text
    assert "does not manage GPU-01010101" in shim.ask(Kind.OPEN, gpu=(1,) * 16).text

    control = raw_control(box)
    assert "version 2" in control.ask("getstatus", version=2)["message"]
    assert "65536 bytes" in control.ask("why", job="x" * 70000)["message"]
    for data in (b"", b"\xff", b"[" * 9000, b'{"id": 1, "version": 1, "body": {"type": "unknown"}}'):
        control.socket.send(data)
        assert "malformed" in control.receive()["message"]
    assert control.ask("getstatus")["type"] == "statusreply"


def test_messages_of_version_1_are_served(box, broker):
    """Spelled out here, apart from the code, as jobs that outlive an upgrade will go on sending them."""
    shim, gpu = raw_shim(box), bytes.fromhex(box.machine.uuid(0)[4:].replace("-", ""))

    def exchange(head, text=b""):
        shim.socket.send(bytes.fromhex(head) + gpu + bytes(64) + text)
        return bytes(shim.receive().frame)[:8].hex(" ", -4)

    # version, kind, id, flags, row, size, count, slab
    zero, one_gib = "0000000000000000", "0000004000000000"
    assert exchange(f"0100 0100 01000000 {zero * 4}", b"limit=1GiB\0job=t\0name=old\0") == "01004000 01000000"
    assert exchange(f"0100 0200 02000000 {zero * 4}") == "01004000 02000000"
    page = (ctypes.c_uint64 * 400).from_buffer(shim.page)
    page[272 + 2] = GiB  # the first row's `used`
    assert exchange(f"0100 0500 03000000 {zero} {one_gib} {one_gib} {zero}") == "01004000 03000000"
    assert (page[16], page[272]) == (GiB, GiB)  # the share's limit, and the row's `granted`

    control = raw_control(box)
    control.socket.send(b'{"id":4,"version":1,"body":{"type":"resize","job":"old","limit":"2GiB"}}')
    assert control.receive()["job"]["gpus"][0]["limit_bytes"] == 2 * GiB


def test_garbage_in_a_page_and_in_frames_harms_no_other_job(box, broker):
    neighbour = box.puppet(limit=12 * GiB, name="neighbour", allocator="direct")
    vandal = raw_shim(box).join(limit="4GiB", name="vandal", allocator="direct")
    assert vandal.charge(GiB).kind == Kind.OK
    draw = random.Random(1)
    numbers = [0, 1, 2 * MiB, 32 * MiB, GiB, 2**63, 2**64 - 1]
    for _ in range(150):
        ctypes.memmove(ctypes.byref(vandal.page), draw.randbytes(4096), 4096)
        fields = {name: draw.choice(numbers) for name in ("size", "count", "slab")}
        unanswered = (Kind.TRIMMED, Kind.RELIEVING, Kind.PARKING)
        vandal.send(draw.choice(unanswered), flags=draw.getrandbits(24), **fields)
        kind = draw.choice([kind for kind in Kind if kind not in unanswered])
        assert vandal.ask(kind, flags=draw.getrandbits(6), **fields) is not None
    ctypes.memset(ctypes.byref(vandal.page), 0xFF, ctypes.sizeof(wire.Page))

    assert used_by_name(box)["neighbour"] == 256 * MiB
    neighbour.alloc(12 * GiB - 256 * MiB)
    assert neighbour.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY


def test_page_cannot_be_shrunk_under_the_broker(box, broker):
    shim = raw_shim(box)
    shim.send(Kind.HELLO, b"limit=1GiB\0")
    (fd,) = socket.recv_fds(shim.socket, 1 << 16, 1)[1]
    with open(fd, "r+b") as page, pytest.raises(PermissionError):
        page.truncate(0)


def test_process_that_asks_and_never_reads_is_hung_up_on(box, broker):
    deaf = raw_shim(box).join(limit="1GiB")
    with pytest.raises(ConnectionError):
        for _ in range(100_000):
            deaf.send(Kind.OPEN)
    assert box.puppet(limit=GiB).mem_info()[1] == GiB


@pytest.mark.slow
def test_subscriber_that_does_not_read_costs_little_and_learns_that_it_missed_events(box, broker):
    deaf, caller = raw_control(box, rcvhwm=1), raw_control(box)
    caller.ask("reserve", token="t", name="job", limit="1GiB")
    for number in range(100):  # each subscription gets every event
        deaf.send("subscribe", request_id=number)
    for _ in range(100):
        assert deaf.receive()["type"] == "done"
    before_bytes = psutil.Process(broker.pid).memory_info().rss
    for round_number in range(200):
        assert caller.ask("resize", job="job", limit=f"{2 + round_number % 2}GiB")["type"] == "jobreply"
    assert psutil.Process(broker.pid).memory_info().rss - before_bytes < 4 * MiB

    kept = 0
    while deaf.socket.poll(500):
        kept += deaf.receive()["type"] == "event"
    assert 500 <= kept < 5000  # ZeroMQ frees its queue of 1,000 by halves, and the kernel holds some too
    caller.ask("resize", job="job", limit="1GiB")
    assert "events were lost" in deaf.receive()["message"]


def test_subscriptions_are_limited_and_those_of_closed_connections_do_not_count(box, broker):
    first = raw_control(box)
    for number in range(257):
        first.send("subscribe", request_id=number)
    replies = [first.receive() for _ in range(257)]
    assert [reply["type"] for reply in replies[:256]] == ["done"] * 256
    assert "limit of 256" in replies[256]["message"]
    first.close()
    second = raw_control(box)
    wait_until(lambda: second.ask("subscribe")["type"] == "done")


@pytest.mark.slow
def test_connections_are_limited_for_each_user_and_others_are_served(box):
    box.share()
    box.serve(
        user="service", options={"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (240, 240))}
    )
    shims = [raw_shim(box) for _ in range(40)]
    assert "limit of 40 connections" in raw_shim(box).hello(limit="1GiB").text
    shims += [raw_shim(box) for _ in range(300)]
    with contextlib.suppress(ConnectionError):
        assert shims[-1].hello(limit="1GiB") is None
    controls = [raw_control(box, reconnect_ivl=-1) for _ in range(50)]
    wait_until(lambda: "limit of 40 connections" in controls[0].ask("getstatus").get("message", ""))

    assert box.puppet(limit=GiB, name="other", user="user1").mem_info()[1] == GiB
    for client in shims + controls[1:]:
        client.close()
    wait_for_value(lambda: controls[0].ask("getstatus")["type"], "statusreply")
    assert raw_shim(box).hello(limit="1GiB").kind == Kind.OK


def test_names_stay_text_in_the_log(box, broker):
    reply = raw_control(box).ask("reserve", token="t", name="a\x1b[2Jb\nforged line", limit="1GiB")
    assert reply["type"] == "reserved"
    wait_until(lambda: "forged" in broker.stderr_text)
    assert "\x1b" not in broker.stderr_text and "\nforged" not in broker.stderr_text
    assert status(box)["jobs"][0]["name"].isprintable()

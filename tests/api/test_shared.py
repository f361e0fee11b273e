"""Buffers that several jobs share. The witness is the card's own count."""

import json
import os
import select
import shutil
import signal
import socket

import psutil
import pytest

import gpuquota
from gpuquota.quota import wire
from support import GiB, MiB, wait_for_value, wait_until
from support.raw import holders, raw_shim, status

SIZE = 5 * GiB
CONTEXT = 256 * MiB


@pytest.fixture
def server(program):
    def start(**keywords):
        puppet = program(context=True, **keywords)
        puppet.execute("job = client.reserve('512MiB', name='server')")
        return puppet

    return start


def create(puppet, publish=True, **options):
    puppet.execute("buffer = job.allocate(size, name='weights', **options)", size=SIZE, options=options)
    puppet.write(puppet.evaluate("buffer.ptr"), b"head")
    puppet.write(puppet.evaluate("buffer.ptr + buffer.nbytes - 4"), b"tail")
    if publish:
        puppet.execute("buffer.publish()")
    return puppet


def attach(puppet):
    puppet.execute("buffer = job.attach('weights')")
    return puppet


def ends(puppet):
    start, size = puppet.evaluate("buffer.ptr, buffer.nbytes")
    return puppet.read(start, 4) + puppet.read(start + size - 4, 4)


def buffers(box):
    return [(each["name"], each["state"], len(each["pids"])) for each in status(box)["buffers"]]


def ledger(box):
    """Shared, unmanaged, and what jobs use."""
    found = status(box)
    used_bytes = sum(share["used_bytes"] for job in found["jobs"] for share in job["gpus"])
    return found["gpus"][0]["shared_bytes"], found["gpus"][0]["unmanaged_bytes"], used_bytes


def broker_pid(box):
    return status(box)["broker"]["pid"]


def test_buffer_can_be_attached_after_its_creator_holder_and_broker_were_killed(box, server):
    """It asks nothing of the card's figures, so a real one can answer it."""
    broker = box.serve()
    creator, survivor = create(server()), server()
    attach(survivor)
    creator.kill()
    broker.end()
    box.serve()
    assert ends(attach(server())) == ends(survivor) == b"headtail"


@pytest.mark.simulated
@pytest.mark.slow
def test_wait_outlasts_a_broker_and_an_interrupted_one_attaches_nothing(box, server):
    broker = box.serve()
    creator, patient, impatient = create(server(), publish=False), server(), server()
    patient.send("execute", "buffer = job.attach('weights', timeout=None)")
    impatient.execute("import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(1)")
    assert isinstance(impatient.failure("job.attach('weights')"), ZeroDivisionError)
    creator.execute("index = job.allocate(1, name='index')")
    impatient.execute("signal.alarm(1)")
    assert isinstance(impatient.failure("job.attach('index')"), ZeroDivisionError)
    impatient.execute("job.allocate(1, name='other').free()")  # answered after it has withdrawn
    creator.execute("index.publish()")
    wait_for_value(lambda: buffers(box), [("weights", "loading", 1), ("index", "ready", 1)])

    broker.end()
    creator.send("execute", "index.free(); buffer.publish()")
    box.serve()
    patient.receive()
    assert ends(patient) == b"headtail"
    wait_for_value(lambda: buffers(box), [("weights", "ready", 2)])
    wait_for_value(lambda: (box.used_bytes(), *ledger(box)), (SIZE + 3 * CONTEXT, SIZE, 3 * CONTEXT, 0))


@pytest.mark.simulated
def test_three_processes_read_one_copy_that_outlives_its_creator(box, server):
    creator, early, late = server(), server(), server()
    early.send("execute", "buffer = job.attach('weights')")
    create(creator, publish=False)
    error = late.failure("job.attach('weights', timeout=0.1)")
    assert isinstance(error, gpuquota.NoSuchBuffer) and "has not published it" in str(error)
    assert not early.answered()
    creator.execute("write_later(buffer.ptr, b'HEAD', new_stream()); buffer.publish()")
    early.receive()
    assert [ends(each) for each in (early, attach(late), creator)] == [b"HEADtail"] * 3
    assert box.used_bytes() == SIZE + 3 * CONTEXT
    wait_for_value(lambda: ledger(box), (SIZE, 3 * CONTEXT, 0))
    assert status(box)["gpus"][0]["available_bytes"] == 16 * GiB - SIZE - 3 * (CONTEXT + 512 * MiB)
    (shown,) = box.status()["buffers"]
    assert (shown["size_bytes"], shown["pids"]) == (SIZE, sorted(p.pid for p in (creator, early, late)))
    table = [line.split() for line in box.gpuquota("status").stdout.splitlines()]
    assert ["weights", "root", "5.0", "GiB", "ready", "1,", "2,", "3"] in table

    assert isinstance(late.failure("job.allocate(1, name='weights')"), gpuquota.BufferExists)
    assert isinstance(late.failure("job.allocate('12GiB', name='more')"), gpuquota.DeviceFull)
    for call in (
        "attach('')",
        "attach(b'x')",
        "attach('a\\n')",
        "attach('a', timeout=-1)",
        "allocate(1, keep=True)",
        "share('a', 1, None)",
        "share('weights', 1, print)",
    ):
        assert isinstance(late.failure(f"job.{call}"), gpuquota.InvalidValue), call

    creator.kill()
    child = early.child("fork", context=False)
    early.execute("job.close()")
    wait_for_value(lambda: buffers(box), [("weights", "ready", 1)])
    assert (ends(late), box.used_bytes()) == (b"HEADtail", SIZE + 2 * CONTEXT)
    late.execute("del buffer")
    wait_for_value(box.used_bytes, 2 * CONTEXT)
    wait_for_value(lambda: ledger(box), (0, 2 * CONTEXT, 0))
    assert child.alive() and not holders(broker_pid(box))


@pytest.mark.simulated
def test_of_servers_that_start_at_once_one_fills_it_and_the_next_if_that_one_fails(box, server):
    *servers, attacher = (server() for _ in range(5))
    for puppet in servers:
        puppet.execute("""
            def fill(buffer):
                global exported
                exported = buffer.__dlpack__()  # as a tensor that outlives the failure would
                open(f"filling{os.getpid()}", "w").close()
                while not os.path.exists(order := f"order{os.getpid()}"):
                    threading.Event().wait(0.05)
                write(buffer.ptr, open(order, "rb").read() or 1 / 0)
        """)
        puppet.send("execute", "buffer = job.share('weights', '5GiB', fill)")

    def take_filler():
        (filler,) = wait_until(lambda: [p for p in servers if (box.folder / f"filling{p.pid}").exists()])
        servers.remove(filler)
        return filler

    def order(filler, data):
        (box.folder / "draft").write_bytes(data)
        (box.folder / "draft").rename(box.folder / f"order{filler.pid}")

    first = take_filler()
    attacher.execute("""
        import concurrent.futures
        waiting = concurrent.futures.ThreadPoolExecutor().submit(job.attach, "weights")
        while not any(thread.name == "gpuquota-link" for thread in threading.enumerate()):
            threading.Event().wait(0.05)
        job.allocate(1, name="other").free()  # answered after the wait has begun
    """)
    first.kill()
    assert 'never published: job "server" died' in str(attacher.evaluate("waiting.exception()"))
    order(second := take_filler(), b"")
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        second.receive()
    order(third := take_filler(), b"full")
    for puppet in (third, *servers):
        puppet.receive()
        assert (ends(puppet), puppet.evaluate("buffer.is_creator")) == (b"full\0\0\0\0", puppet is third)
    second.execute("del exported; import gc; gc.collect()")
    wait_for_value(box.used_bytes, SIZE + 4 * CONTEXT)


@pytest.mark.machine(switches={"fresh_memory": "garbage"})
@pytest.mark.slow
def test_kept_buffer_keeps_its_broker_until_it_is_removed(box, server):
    creator = server(broker_idle="0s")
    creator.execute('zeroed = job.allocate(3, name="it\'s; $(odd)", keep=True); zeroed.publish()')
    assert creator.read(creator.evaluate("zeroed.ptr"), 3) == bytes(3)
    broker = psutil.Process(broker_pid(box))
    creator.kill()
    with pytest.raises(psutil.TimeoutExpired):
        broker.wait(3)
    assert (buffers(box), box.used_bytes()) == ([("it's; $(odd)", "ready", 0)], 2 * MiB)
    done = box.gpuquota("remove", "weights", check=False)
    assert done.returncode == 1 and 'no buffer named "weights"' in done.stderr
    assert (
        box.gpuquota("remove", "it's; $(odd)").stdout
        == 'Removed buffer "it\'s; $(odd)" (2 MiB) from GPU 0.\n'
    )
    wait_for_value(box.used_bytes, 0)
    wait_until(
        lambda: not broker.is_running() or broker.status() == psutil.STATUS_ZOMBIE, "the broker leaves"
    )


@pytest.mark.simulated
@pytest.mark.parametrize(
    "charged",
    ["owner", *(pytest.param(whom, marks=pytest.mark.slow) for whom in ("importer", "both", "nobody"))],
)
def test_it_is_counted_once_through_every_death_whomever_nvml_charges(box, server, charged):
    box.machine.set("nvml_charges", charged)
    broker = box.serve()
    capped = server(limit="1GiB", allocator="direct")
    create(capped, keep=True)
    plain = attach(server())

    def check():
        wait_for_value(lambda: buffers(box), [("weights", "ready", 2)])
        # A new context is measured at once, so no wrong figure can be still on its way.
        capped.execute("extra = get('cuCtxCreate_v2', 0, 0); must('cuCtxDestroy_v2', extra)")
        capped.free(capped.alloc(GiB - CONTEXT))
        wait_for_value(lambda: ledger(box), (SIZE, CONTEXT, CONTEXT))
        assert [(each["pid"], each["used_bytes"]) for each in status(box)["unmanaged"]] == [
            (plain.pid, CONTEXT)
        ]
        assert (ends(capped), ends(plain), box.used_bytes()) == (b"headtail", b"headtail", SIZE + 2 * CONTEXT)
        plain.execute("job.attach('weights').free()")

    check()
    (holder,) = holders(broker.pid)
    holder.kill()
    wait_until(lambda: "keep their data" in broker.stderr_text)
    check()
    broker.end()
    broker = box.serve()
    check()

    # With the store lost, the first to come back is the one that never asked for it to be kept.
    capped.signal(signal.SIGSTOP)
    broker.end()
    shutil.rmtree(box.env()["GPUQUOTA_STATE_DIR"])
    broker = box.serve()
    wait_for_value(lambda: buffers(box), [("weights", "ready", 1)])
    capped.signal(signal.SIGCONT)
    check()

    capped.kill()
    plain.kill()
    wait_for_value(lambda: ledger(box), (SIZE, 0, 0))
    restarted = attach(server())
    assert ends(restarted) == b"headtail"
    restarted.exit()
    wait_for_value(lambda: buffers(box), [("weights", "ready", 0)])
    broker.end()
    broker = box.serve()
    assert (buffers(box), box.used_bytes()) == ([], 0) and "ended with the last broker" in broker.stderr_text


@pytest.mark.simulated
def test_another_user_neither_attaches_nor_removes_it_and_it_counts_against_its_own(box, server):
    box.share()
    box.configure('admins = ["user0"]\n[users.user1]\nquota = "6GiB"')
    box.serve(user="service")
    owner, other = create(server(user="user1"), keep=True), server(user="user2")
    assert "no job of user2" in str(other.failure("job.attach('weights', timeout=0)"))
    assert isinstance(other.failure("client.remove('weights')"), gpuquota.NoSuchBuffer)
    assert isinstance(other.failure("client.remove('weights', user='user1')"), gpuquota.NotPermitted)
    other.execute("buffer = job.allocate('1GiB', name='weights')")
    assert (ends(other), ends(owner)) == (bytes(8), b"headtail")
    for call in ("job.allocate('1GiB', name='more')", "client.reserve('1GiB', timeout=0)"):
        assert isinstance(owner.failure(call), gpuquota.QuotaExceeded)

    assert (
        "while jobs use it: 1." in box.gpuquota("remove", "weights", "--user", "user1", user="user0").stdout
    )
    seen = json.loads(box.gpuquota("status", "--json", user="user2").stdout)["buffers"]
    assert [(each["user"], each["state"]) for each in seen] == [("user1", "removed"), ("user2", "loading")]
    assert ends(owner) == b"headtail"
    owner.execute("buffer.free(); client.reserve('5GiB', timeout=0)")
    assert box.used_bytes() == GiB + 2 * CONTEXT


@pytest.mark.simulated
@pytest.mark.frameworks
def test_pytorch_reads_it_with_no_copy_under_a_limit_far_below_its_size(box, program, server):
    creator = create(server())
    reader = program(limit="1GiB")
    reader.execute("""
        import torch
        with client.reserve("1MiB") as job:
            buffer = job.attach("weights")
            pointer, tensor = buffer.ptr, torch.from_dlpack(buffer)
    """)
    assert reader.evaluate("tensor.data_ptr() == pointer, tensor.numel(), torch.cuda.memory_reserved()") == (
        True,
        SIZE,
        0,
    )
    creator.write(creator.evaluate("buffer.ptr + buffer.nbytes - 4"), b"live")
    creator.kill()
    assert reader.evaluate("bytes(tensor[-4:].cpu().tolist())") == b"live"
    wait_for_value(lambda: ledger(box), (SIZE, 0, CONTEXT))
    reader.execute("del tensor")
    wait_for_value(box.used_bytes, CONTEXT)


@pytest.mark.simulated
def test_broker_keeps_no_descriptor_that_it_did_not_ask_for(box):
    box.serve()
    shim = raw_shim(box)
    shim.hello(limit="1GiB")
    reader, writer = os.pipe()
    for kind in (wire.Kind.MAPPED, wire.Kind.CREDIT):
        frame = wire.Frame(version=wire.VERSION, kind=kind, gpu=shim.gpu, size=MiB)
        socket.send_fds(shim.socket, [bytes(frame) + b"weights"], [writer] * 3)
        assert shim.receive().kind != wire.Kind.OK
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert select.select([pipe], [], [], 30)[0] and pipe.read() == b""

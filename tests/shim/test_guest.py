"""The shim is a guest in someone else's process."""

import signal
import socket
from pathlib import Path

import psutil

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

PROGRAMS = Path(__file__).with_name("programs")
LIMIT = 4 * GiB


def run_capped(box, name, allocator, **keywords):
    program = box.compile(PROGRAMS / name)
    return box.gpuquota("run", "--limit", "1GiB", "--allocator", allocator, "--", program, **keywords)


def test_threads_under_a_storm_of_signals_get_distinct_blocks_and_give_all_back(box, allocator):
    done = run_capped(box, "threads.c", allocator)
    assert done.stdout == "ok\n"


def test_frees_at_exit_and_a_dead_stderr_end_nothing(box, allocator):
    done = run_capped(box, "untidy.c", allocator)
    assert (done.stdout, done.stderr) == ("denied\nfreed late\n", "")


SOCKETS = """
def sockets(kind=None):
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            wrapper = socket.socket(fileno=fd)
        except OSError:
            continue
        found += [fd] * (kind in (None, wrapper.type))
        wrapper.detach()
    return found
"""


def test_program_may_close_the_shims_descriptor_and_use_the_number_again(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator)
    job.execute(SOCKETS)
    block = job.alloc(GiB)
    job.write(block, b"kept")
    for _ in range(2):
        [fd] = job.sockets(socket.SOCK_SEQPACKET)
        job.execute("near, far = socket.socketpair(); os.dup2(near.detach(), fd); far.send(b'mine')", fd=fd)

        assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
        job.free(job.alloc(2 * GiB))
        assert job.evaluate("os.read(fd, 99)") == b"mine"
        assert job.evaluate("__import__('select').select([far], [], [], 0)[0]") == []
    assert job.read(block, 4) == b"kept"
    wait_for_value(box.job_bytes, box.about(box.context_bytes + GiB))
    job.free(block)
    most_bytes = 2 * box.context_bytes + box.slack_bytes
    wait_until(lambda: box.used_bytes() <= most_bytes, "the slab from before has gone back")


def test_closed_standard_descriptors_are_not_taken(start):
    job = start(limit=LIMIT, context=False)
    job.execute("os.closerange(0, 3)")
    job.open_context()
    assert job.try_alloc(LIMIT)[0] == OUT_OF_MEMORY
    job.execute(SOCKETS)
    assert min(job.sockets()) > 2


def test_child_forked_after_cuda_shares_nothing_and_harms_nothing(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator)
    block = job.alloc(GiB)
    job.write(block, b"parent")
    child = job.child("fork", context=False)
    child.execute(SOCKETS)
    assert child.sockets(socket.SOCK_SEQPACKET) == []
    assert child.try_open() != SUCCESS  # as without a limit
    assert child.try_alloc(MiB)[0] != SUCCESS
    assert child.call("cuMemFree_v2", block) != SUCCESS
    child.exit()

    assert job.read(block, 6) == b"parent"
    assert box.job_bytes() == box.about(box.context_bytes + GiB)
    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    assert job.stderr.count("gpuquota:") == 1


def test_job_that_wipes_its_variables_is_still_capped(start):
    job = start(limit=LIMIT, context=False)
    job.execute("for name in ('LIMIT', 'JOB', 'JOB_LIMIT', 'DIR'): del os.environ['GPUQUOTA_' + name]")
    job.open_context()
    assert job.mem_info()[1] == LIMIT


def test_broker_that_a_job_starts_is_not_its_child_even_if_it_ignores_children(box, start):
    job = start(limit=LIMIT, context=False)
    job.execute("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    job.open_context()
    assert psutil.Process(job.pid).children(recursive=True) == []
    assert job.stderr == job.process.stdout_text == ""


def test_ctrl_c_leaves_the_queue_and_other_signals_do_not(box, start):
    size = box.card_bytes * 6 // 10
    start(limit=size, name="running")
    job = start(limit=size, name="waiting", context=False)
    job.execute("""
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def wait_for_room():
            try:
                return try_open()
            except KeyboardInterrupt:
                return "interrupted"
    """)
    job.send("wait_for_room")
    wait_until(lambda: "wait" in job.stderr)
    job.signal(signal.SIGUSR1)
    assert box.job("waiting")["state"] == "waiting" and not job.answered()

    job.signal(signal.SIGINT)
    assert job.receive() == "interrupted"
    wait_until(lambda: all(other["state"] != "waiting" for other in box.status()["jobs"]))

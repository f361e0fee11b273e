"""Calls that wait for a resize or for room, and who is asked to make it, with real processes."""

import json
import signal
import sys
import textwrap

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.hooks import equip
from support.puppet import PROGRAM

pytestmark = pytest.mark.simulated

# Each takes 3 GiB, and gives the driver's result.
WAYS = {
    "block": "try_alloc(3 << 30)[0]",
    "pitched": "try_pitched(1 << 20, 3 << 10)[0]",
    "managed": "out('cuMemAllocManaged', 3 << 30, 1)[0]",
    "virtual": "try_create(3 << 30)[0]",
    "ordered": "try_async(3 << 30)[0]",
    "array": "try_array3d(1024, 1024, 768)[0]",
    "graph": "try_launch(instantiate(graph(3 << 30)[0]))",
}


def history(box):
    return json.loads(box.gpuquota("history", "--json").stdout)["jobs"]


def says(job, words, times=1):
    wait_until(lambda: job.stderr.count(words) >= times, f"the job says {words!r}")


def test_call_at_the_limit_says_so_outlives_a_broker_and_goes_on_after_a_resize(box):
    broker = box.serve()
    job = box.puppet(run=["--limit", "2GiB", "--name", "long", "--on-limit", "wait"])
    job.send("try_alloc", 3 * GiB)
    says(job, "It goes on after: gpuquota resize long --limit 4GiB")
    assert "waiting for a resize" in box.gpuquota("status").stdout
    assert "past its 2.0 GiB limit" in box.gpuquota("why", "long").stdout

    broker.end()
    box.serve()
    wait_until(lambda: box.job()["reason"], "the next broker knows of the wait")
    assert not job.answered()
    box.gpuquota("resize", "long", "--limit", "4GiB")
    assert job.receive()[0] == SUCCESS and box.job()["denials"] == 0
    assert box.machine.process_bytes(0)[job.pid] == 3328 * MiB


@pytest.mark.slow
@pytest.mark.machine(gpus=[24 * GiB])
def test_every_way_of_allocating_waits_at_the_limit(box):
    job = equip(box.puppet(limit="1GiB", name="long", on_limit="wait"))
    for count, (way, call) in enumerate(WAYS.items(), 1):
        job.send("evaluate", call)
        says(job, "waiting for a resize", count)
        assert not job.answered(), way
        box.gpuquota("resize", "long", "--limit", f"{3 * count + 1}GiB")
        assert job.receive() == SUCCESS, way


def test_wait_at_the_limit_ends_by_its_bound_by_ctrl_c_or_by_another_threads_free(box):
    bounded = box.puppet(limit="1GiB", on_limit="wait", wait="200ms")
    assert bounded.try_alloc(GiB)[0] == OUT_OF_MEMORY and "It waited 0.2s" in bounded.stderr

    job = box.puppet(limit="2GiB", name="long", on_limit="wait")
    job.execute("import signal; heard = []; signal.signal(signal.SIGINT, lambda *_: heard.append(1))")
    block = job.alloc(GiB)
    job.send("try_alloc", GiB)
    says(job, "waiting for a resize")
    job.signal(signal.SIGINT)
    assert job.receive()[0] == OUT_OF_MEMORY and job.evaluate("heard") == [1]
    wait_for_value(lambda: box.job("long")["reason"], None)

    job.execute(
        """
        from concurrent.futures import ThreadPoolExecutor
        waiting = ThreadPoolExecutor().submit(lambda: open_context() or try_alloc(1 << 30)[0])
        """
    )
    wait_until(lambda: box.job("long")["reason"], "the thread waits")
    job.free(job.alloc(256 * MiB))
    job.free(block)
    assert job.evaluate("waiting.result()") == SUCCESS


def test_buffer_waits_at_the_limit_while_others_are_freed_and_ctrl_c_ends_that(box):
    job = box.puppet()
    job.execute(
        """
        import gpuquota, signal
        from concurrent.futures import ThreadPoolExecutor
        job = gpuquota.Client().reserve("2GiB", name="api", on_limit="wait")
        first = job.allocate("1536MiB")
        waiting = ThreadPoolExecutor().submit(job.allocate, "1GiB")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def take(size):
            try:
                return job.allocate(size).nbytes
            except KeyboardInterrupt:
                return "interrupted"
        """
    )
    says(job, "waiting for a resize")
    job.execute("first.free()")
    assert job.evaluate("waiting.result().nbytes") == GiB

    job.send("take", "2GiB")
    says(job, "waiting for a resize", 2)
    job.signal(signal.SIGINT)
    assert job.receive() == "interrupted"
    wait_for_value(lambda: box.job("api")["reason"], None)
    job.send("take", "2GiB")
    says(job, "waiting for a resize", 3)
    box.gpuquota("resize", "api", "--limit", "3GiB")
    assert job.receive() == 2 * GiB


@pytest.mark.machine(gpus=[24 * GiB])
def test_loop_waits_for_the_neighbour_that_took_its_room_and_is_then_first(box, allocator):
    loop = box.puppet(limit="14GiB", request="4GiB", name="loop", allocator=allocator)
    weights, activations = loop.alloc(2 * GiB), loop.alloc(8 * GiB)
    loop.write(weights, b"weights")
    large, later = (box.puppet(limit="18GiB", context=False) for _ in range(2))
    large.send("try_open")
    says(large, "is waiting")
    later.send("try_open")
    says(later, "is waiting")
    loop.free(activations)
    assert large.receive() == SUCCESS and large.alloc(17 * GiB)

    loop.send("alloc", 8 * GiB)
    says(loop, "is waiting to borrow 8.0 GiB")
    large.exit()
    assert loop.receive() and loop.read(weights, 7) == b"weights"
    assert not later.answered() and box.job("loop")["denials"] == 0
    loop.exit()
    assert later.receive() == SUCCESS


def test_youngest_is_refused_when_all_who_could_make_room_wait(box):
    old, young = (box.puppet(limit="14GiB", request="1GiB", on_limit="wait") for _ in range(2))
    old.alloc(3 * GiB)
    young.alloc(3 * GiB)
    young.send("try_alloc", 10 * GiB)
    says(young, "is waiting to borrow")
    old.send("try_alloc", 10 * GiB)
    assert young.receive()[0] == OUT_OF_MEMORY and "this is the youngest" in young.stderr
    young.exit()
    assert old.receive()[0] == SUCCESS


GROWS = f"""
    import pathlib, runpy, sys, time
    cuda = runpy.run_path({PROGRAM!r})
    cuda["open_context"]()
    pathlib.Path(f"ready-{{sys.argv[1]}}").touch()
    while len(list(pathlib.Path().glob("ready-*"))) < 8:
        time.sleep(0.01)
    for _ in range(27):
        cuda["alloc"](256 << 20)
        time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.machine(gpus=[24 * GiB] * 2)
@pytest.mark.parametrize("how", ["run", "submit"])
def test_eight_jobs_that_grow_together_past_what_two_cards_hold_all_finish(box, how):
    flags = [how, "--request", "2GiB", "--limit", "12GiB", *["--on-limit", "wait"] * (how == "run")]
    program = [sys.executable, "-c", textwrap.dedent(GROWS)]
    box.serve()
    jobs = [box.start(GPUQUOTA, *flags, "--", *program, number) for number in range(8)]
    assert [job.wait() for job in jobs] == [0] * 8, [job.stderr_text for job in jobs]
    box.gpuquota("wait", "--all")
    wait_for_value(lambda: len(history(box)), 8)
    shares = [(record["denials"], *record["gpus"]) for record in history(box)]
    assert {(denials, share["peak_bytes"]) for denials, share in shares} == {(0, 7 * GiB)}
    assert {share["index"] for _, share in shares} == {0, 1}


UNLOADS = """
    import gpuquota, signal, time
    context, unloads = get("cuCtxGetCurrent"), []
    def unload(*_):
        unloads.append(1)
        time.sleep(4)
        must("cuCtxSetCurrent", context)
        free(model)
    signal.signal(signal.SIGUSR1, unload)
    if has_callback:
        gpuquota.on_pressure(unload)
    open(name, "w").write(str(os.getpid()))
"""


@pytest.mark.slow
@pytest.mark.machine(gpus=[24 * GiB])
@pytest.mark.parametrize(
    ("has_callback", "fifth"),
    [(False, {"request": "1GiB"}), (True, {"request": "1GiB"}), (False, {"wait": "0"})],
    ids=["command", "callback", "in the queue"],
)
def test_one_of_four_slow_borrowers_unloads_and_the_fifth_job_waits_for_that(box, has_callback, fifth):
    servers = []
    for name in "abcd":
        hook = [] if has_callback else ["--on-pressure", f"kill -USR1 $(cat {name})"]
        servers.append(server := box.puppet(run=["--limit", "8GiB", "--request", "1GiB", *hook]))
        server.execute(UNLOADS, name=name, has_callback=has_callback, model=server.alloc(5 * GiB))
    assert box.puppet(limit="6GiB", **fifth).try_alloc(5 * GiB)[0] == SUCCESS
    assert sorted(server.evaluate("len(unloads)") for server in servers) == [0, 0, 0, 1]

"""`Client` and `Job`: reserving, waiting, and acting on jobs."""

import signal
import sys

import pytest

import gpuquota
from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM, Puppet


def start_in_job(box, owner):
    """A puppet that `owner` starts with `job.env`."""

    def start(address):
        owner.execute("subprocess.Popen(command, env=job.env)", command=[sys.executable, PROGRAM, address])
        return owner.process

    child = Puppet(box, start)
    child.open_context()
    return child


@pytest.mark.cardless
def test_importing_the_package_loads_nothing_else(box):
    source = "import sys; before = set(sys.modules); import gpuquota; print(*set(sys.modules) - before)"
    loaded = box.python(source).stdout.split()
    assert [name for name in loaded if name.startswith(("gpuquota.", "zmq", "msgspec", "cuda"))] == []


def test_every_public_name_resolves():
    assert all(getattr(gpuquota, name).__name__ == name for name in gpuquota.__all__)
    for name in ("QuotaExceeded", "DeviceFull", "BrokerUnavailable", "NotPermitted"):
        assert issubclass(getattr(gpuquota, name), gpuquota.Error)
    assert issubclass(gpuquota.QuotaExceeded, MemoryError)
    assert not hasattr(gpuquota, "Clinet")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"limit": "4096"}, "no unit"),
        ({"limit": 4.5}, "whole number"),
        ({"limit": -GiB}, "negative"),
        ({"limit": 0}, "zero"),
        ({"request": "1,5GiB"}, "comma"),
        ({"timeout": -1}, "zero or more"),
        ({"timeout": float("nan")}, "zero or more"),
        ({"timeout": "30"}, "no unit"),
        ({"name": " "}, "blank"),
        ({"name": "x" * 129}, "at most 128"),
        ({"gpus": 0}, "number of GPUs"),
        ({"gpus": 1, "device": 0}, "not both"),
        ({"device": "0,"}, "missing"),
        ({"allocator": "best"}, "auto, pool or direct"),
    ],
)
def test_bad_terms_are_refused_before_any_broker_is_asked(tmp_path, keywords, cause):
    with pytest.raises(gpuquota.InvalidValue, match=cause):
        gpuquota.Client(tmp_path / "absent").reserve(**{"limit": "1GiB"} | keywords)


def test_a_missing_broker_is_an_error_that_names_the_folder(tmp_path):
    with gpuquota.Client(tmp_path / "absent") as client:
        for call in (client.status, client.events, lambda: client.reserve("1GiB"), lambda: client.stop("a")):
            with pytest.raises(gpuquota.BrokerUnavailable, match="absent, which is not a folder"):
                call()
    with pytest.raises(gpuquota.Error, match="closed"):
        client.status()


def test_children_share_the_reservation_until_it_is_closed(box, program):
    owner = program()
    owner.execute("job = client.reserve(limit='4GiB', request=2 * GiB, name='api', allocator='direct')")
    share = box.job("api")["gpus"][0]
    assert (share["limit_bytes"], share["request_bytes"], share["used_bytes"]) == (4 * GiB, 2 * GiB, 0)

    first, second = start_in_job(box, owner), start_in_job(box, owner)
    first.alloc(2 * GiB)
    assert second.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY
    usage = owner.evaluate("job.usage()")
    assert (usage.used_bytes, usage.denials) == (box.about(2 * GiB + 2 * box.context_bytes), 1)
    assert usage.free_bytes == box.about(4 * GiB - box.used_bytes())
    assert second.evaluate("__import__('gpuquota').usage().id") == owner.evaluate("job.id")
    assert "2.0 GiB" in owner.evaluate("client.why(job)")

    assert owner.evaluate("client.resize('api', limit='6GiB').limit_bytes") == 6 * GiB
    second.alloc(2 * GiB)
    first.exit()
    second.exit()
    owner.execute("client.close(); job.close()")
    wait_for_value(lambda: box.status()["jobs"], [])
    assert "closed" in str(owner.failure("job.allocate(1)"))


@pytest.mark.simulated
def test_a_reservation_waits_for_room_as_long_as_it_may(box, program):
    first, second = program(), program()
    first.execute("job = client.reserve('12GiB', name='first')")
    for never in ("'17GiB'", "'8GiB', timeout=0", "'8GiB', timeout=0.2"):
        assert isinstance(second.failure(f"client.reserve({never})"), gpuquota.DeviceFull)

    second.send("failure", "try: client.reserve('8GiB', name='fickle')\nexcept KeyboardInterrupt: 1 / 0")
    wait_until(lambda: "fickle" in second.stderr, "it says why it waits")
    second.signal(signal.SIGINT)
    assert isinstance(second.receive(), ZeroDivisionError)
    assert box.job()["name"] == "first"

    second.send("evaluate", "client.reserve('8GiB', name='patient').usage().limit_bytes")
    wait_until(lambda: "patient" in second.stderr, "it says why it waits")
    assert not second.answered()
    first.kill()
    assert second.receive() == 8 * GiB


@pytest.mark.slow
def test_a_reservation_and_a_subscription_outlive_the_broker(box, program):
    broker = box.serve()
    owner = program()
    owner.execute("job = client.reserve('2GiB', name='kept'); job.resize('3GiB'); events = client.events(1)")
    broker.end()
    box.serve()
    usage = owner.evaluate("job.usage()")
    assert (usage.id, usage.limit_bytes) == (owner.evaluate("job.id"), 3 * GiB)

    def hears_of_a_resize():
        owner.execute("job.resize('4GiB' if job.usage().limit_bytes == 3 * GiB else '3GiB')")
        return owner.evaluate("any(event.kind == 'resized' for event in events)")

    wait_until(hears_of_a_resize)
    owner.execute("job.close()")
    assert box.status()["jobs"] == []


@pytest.mark.cardless
def test_threads_and_forked_children_share_a_client(box, program):
    owner = program()
    owner.execute("""
        from concurrent.futures import ThreadPoolExecutor
        job = client.reserve("1GiB", name="parent")
        events = client.events()
        def come_and_go(number):
            with client.reserve(512 * MiB + number * MiB) as own:
                return own.usage().limit_bytes
        with ThreadPoolExecutor(6) as pool:
            limits = list(pool.map(come_and_go, range(12)))
    """)
    assert owner.evaluate("limits") == [(512 + number) * MiB for number in range(12)]

    child = owner.child("fork", context=False)
    assert child.evaluate("job.usage().name") == "parent"
    child.execute("client.reserve('1GiB', name='child')")
    assert sorted(job["name"] for job in box.status()["jobs"]) == ["child", "parent"]
    child.execute("client.close()")
    child.exit()
    assert box.job()["name"] == "parent"
    assert owner.evaluate("any(event.name == 'child' and event.kind == 'ended' for event in events)")

    owner.execute("threading.Timer(0.1, events.close).start(); list(events)")  # returns once it is closed


@pytest.mark.slow
def test_stop_ends_a_job_by_name_and_never_guesses(box, program):
    twins = [box.puppet(limit="1GiB", name="twin", allocator="direct") for _ in range(2)]
    caller = program()
    ids = sorted(job.id for job in caller.evaluate("client.status().jobs"))
    error = caller.failure("client.stop('twin')")
    assert isinstance(error, gpuquota.NoSuchJob) and all(each in str(error) for each in ids)
    assert isinstance(caller.failure("client.stop()"), gpuquota.InvalidValue)
    assert all(twin.alive() for twin in twins)
    assert sorted(caller.evaluate("client.stop('twin', all=True)")) == ids
    assert [twin.process.wait() for twin in twins] == [-signal.SIGTERM] * 2


@pytest.mark.slow
def test_a_silent_broker_is_an_error_after_the_timeout(box, program):
    broker = box.serve()
    caller = program()
    broker.send_signal(signal.SIGSTOP)
    error = caller.failure("gpuquota.Client(timeout=0.2).reserve('1GiB')")
    assert isinstance(error, gpuquota.BrokerUnavailable) and "did not answer within 0.2s" in str(error)
    broker.send_signal(signal.SIGCONT)
    wait_for_value(lambda: box.status()["jobs"], [])


def test_limit_caps_this_process_and_usage_reports_it(box, program):
    job = program()
    assert isinstance(job.failure("gpuquota.usage()"), gpuquota.NoSuchJob)
    job.execute("gpuquota.limit(2 * GiB, allocator='direct')")
    before = job.evaluate("gpuquota.usage()")
    assert (before.used_bytes, before.limit_bytes) == (0, 2 * GiB)
    job.open_context()
    job.alloc(GiB)
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert job.evaluate("gpuquota.usage().used_bytes") == box.about(GiB + box.context_bytes)
    assert box.used_bytes() == box.about(GiB + box.context_bytes)

    too_late = program(context=True)
    assert isinstance(too_late.failure("gpuquota.limit('1GiB')"), gpuquota.Error)


@pytest.mark.simulated
@pytest.mark.slow
def test_another_users_job_is_out_of_reach(box, program):
    box.share()
    box.serve(user="service")
    owner, other = program(user="user0"), program(user="user1")
    job_id = owner.evaluate("client.reserve('1GiB').id")
    for call in ("stop({!r})", "resize({!r}, '2GiB')", "reclaim({!r})"):
        assert isinstance(other.failure("client." + call.format(job_id)), gpuquota.NotPermitted)
    assert box.job_bytes(field="limit_bytes") == GiB

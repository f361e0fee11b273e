"""What reaches a Python job when others want what it has borrowed. PyTorch is tested in tests/system."""

import pytest

from support import GiB, wait_until


@pytest.fixture
def borrower(box, start, allocator):
    job = start(limit=box.card_bytes * 7 // 8, request=GiB, allocator=allocator, name="borrower")
    job.execute(
        """
        import gpuquota
        held, calls = [alloc(size)], []

        @gpuquota.on_pressure
        def broken():
            calls.append("broken")
            raise ValueError("no luck")

        @gpuquota.on_pressure
        def unload():
            calls.append("unload")
            while held:
                free(held.pop())
        """,
        size=box.card_bytes * 3 // 4,
    )
    return job


def test_callbacks_run_in_order_past_one_that_fails_and_the_waiting_job_gets_in(box, start, borrower):
    assert borrower.evaluate("calls") == []
    start(limit=box.card_bytes // 2).alloc(box.card_bytes // 3)
    assert borrower.evaluate("calls[:2]") == ["broken", "unload"]
    assert "on_pressure callback failed" in borrower.stderr and "no luck" in borrower.stderr
    borrower.exit()
    assert borrower.process.wait() == 0


def test_nothing_runs_until_a_capture_has_ended(box, start, borrower):
    stream = borrower.get("cuStreamCreate", 1)
    borrower.must("cuStreamBeginCapture_v2", stream, 0)
    waiting = start(limit=box.card_bytes // 2, name="waiting", context=False)
    waiting.send("open_context")
    wait_until(lambda: "wait" in waiting.stderr)
    box.gpuquota("reclaim", "borrower")
    assert box.job("waiting")["state"] == "waiting"
    assert borrower.evaluate("calls") == []

    borrower.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)
    waiting.receive()


def test_only_a_function_can_be_registered():
    from gpuquota.clients.pressure import on_pressure

    with pytest.raises(TypeError, match="not str"):
        on_pressure("unload")

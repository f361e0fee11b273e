import pytest

from support import GiB, raw, tested, wait_until
from support.hooks import equip


class Lot:
    """A box whose card has passed the self-test of parking, with one job that has agreed to it."""

    MARK = b"as it was left"
    BUDGET = '[spill]\nhost = "64GiB"\n'

    def __init__(self, box):
        self.box = box
        box.configure(self.BUDGET)
        tested.pass_parking(box)

    def start(self, preamble="", **variables):
        """A puppet whose `pointer` leads to `MARK`."""
        variables = {"limit": "4GiB", "park_after": "1h", "name": "parker"} | variables
        job = equip(self.box.puppet(context=False, **variables))
        job.execute(preamble)
        job.open_context()
        job.pointer = job.alloc(GiB)
        job.write(job.pointer, self.MARK)
        return job

    def is_intact(self, job):
        return job.read(job.pointer, len(self.MARK)) == self.MARK

    def status(self):
        return next(job for job in raw.status(self.box)["jobs"] if job["name"] == "parker")

    def order(self):
        """Asks for a park. The returned connection has the answer."""
        control = raw.raw_control(self.box)
        control.send("park", job=self.status()["id"])
        return control

    def try_park(self):
        """Why it was not parked, or None."""
        return self.order().receive().get("message")

    def park(self, pid):
        wait_until(lambda: not self.status()["park_refusal"], "nothing keeps the job from being parked")
        assert self.try_park() is None
        assert self.state(pid) == "checkpointed"

    def state(self, pid):
        return self.box.machine.checkpoint_state(pid)

    def take_the_room(self):
        return self.box.puppet(limit="14GiB", name="other")

    def is_waiting(self):
        return "wait" in (self.status()["reason"] or "")


@pytest.fixture
def lot(box):
    return Lot(box)

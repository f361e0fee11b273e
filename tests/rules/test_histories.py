"""Random histories. `CheckedRules` checks the ledger after every event, and `World` the promises."""

import re

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from gpuquota.quota.rules.invariants import BrokenInvariant
from gpuquota.quota.rules.memory import credit
from support.model.audit import audit
from support.model.chaos import WEIGHTS, Chaos, play


class Promises(RuleBasedStateMachine):
    """The same acts as the seeded histories, chosen by Hypothesis, which shrinks a failure."""

    chaos = None

    @initialize(data=st.data(), prompt=st.booleans())
    def begin(self, data, prompt):
        self.chaos = Chaos(lambda options: options[data.draw(st.integers(0, len(options) - 1))], prompt)
        for _ in range(3):
            self.chaos.start()

    @rule(act=st.sampled_from([*WEIGHTS, "allocate", "allocate", "start"]))
    def act(self, act):
        getattr(self.chaos, act)()
        self.chaos.deliver()

    def teardown(self):
        if self.chaos:
            audit(self.chaos.world)
            self.chaos.world.end()


TestPromises = pytest.mark.slow(Promises.TestCase)
TestPromises.settings = settings(
    max_examples=40,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))])
def test_seeded_history_breaks_no_promise(seed):
    assert play(seed).event_count > 100


@pytest.mark.parametrize("seed", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 10, 11))])
def test_seeded_history_with_parking_loses_no_job(seed):
    seen = play(seed, acts=750, parks=True).seen
    assert seen["parked"] and seen["woken"]


@pytest.mark.parametrize(
    ("function", "answer", "finding"),
    [
        ("state.parked.called_at", 0.0, "only once it has been idle"),
        ("parking.waking._queue", None, "wanted is on its way"),
        ("parking.images._leave", None, "each byte is charged once"),
    ],
)
def test_histories_notice_a_fault_in_parking(monkeypatch, function, answer, finding):
    monkeypatch.setattr(f"gpuquota.quota.rules.{function}", lambda *_: answer)
    with pytest.raises(BrokenInvariant, match=finding):
        play(4, acts=750, parks=True)


def test_history_replays_from_its_seed():
    first, second = play(3, acts=400), play(3, acts=400)
    assert first.events and (first.events, first.store) == (second.events, second.store)


def test_histories_notice_credit_that_is_never_taken_back(monkeypatch):
    monkeypatch.setattr(credit, "take_back", lambda ledger, account: None)
    with pytest.raises(BrokenInvariant, match="can always reach its request"):
        for seed in range(8):
            play(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "answer", "finding", "first_seed"),
    [
        ("samples._release_remains", [], "a dead job goes|a job pays for nobody else", 3),
        ("samples.lingering", [], "a dead job goes|a job pays for nobody else", 2),
        ("memory.buffers.settled_bytes", 0, "each byte is charged once|a job pays for nobody else", 0),
        ("jobs.members._overhead_bytes", 0, "a job is charged all that it holds", 2),
        (
            "memory.hold._follow",
            None,
            "finds its request|what was granted is there|gives way to a module",
            15,
        ),
        ("jobs.admission._count_overtakes", None, "overtaking is bounded", 21),
        ("memory.pauses.deadlocked", [], "there is no deadlock", 6),
        ("jobs.admission._wanted_by_others", {}, "delays nobody", 0),
        ("jobs.time_limits.enforce", None, "is stopped at its time limit", 3),
        ("jobs.placement._load", 0, "is spread to a card that is idle", 9),
    ],
)
def test_histories_notice_a_function_that_does_nothing(monkeypatch, function, answer, finding, first_seed):
    """Each starts at a seed that is known to find it, and goes on in case the histories have changed."""
    monkeypatch.setattr(f"gpuquota.quota.rules.{function}", lambda *_: answer)
    with pytest.raises(BrokenInvariant, match=finding):
        for seed in range(first_seed, 60):
            try:
                play(seed)
            except BrokenInvariant as error:
                if re.search(finding, str(error)):  # else another check came first, and this one is unproven
                    raise

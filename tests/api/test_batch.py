"""`fit_batch`, on arithmetic steps and on a capped process. test_pytorch.py has it under PyTorch."""

import gc
import math
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuquota
from support import GiB, MiB


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each try collects garbage, and need not walk all of pytest's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def fits_up_to(largest, tried=None, error=MemoryError):
    def step(batch):
        if tried is not None:
            tried.append(batch)
        if batch > largest:
            raise error

    return step


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(largest=st.integers(1, 300), start=st.integers(1, 300))
def test_the_result_is_exact_in_a_logarithmic_number_of_tries(largest, start):
    tried = []
    assert gpuquota.fit_batch(fits_up_to(largest, tried), start=start) == largest
    assert len(set(tried)) == len(tried) <= 2 * math.log2(max(largest, start)) + 2


def test_margin_and_maximum_lower_the_result():
    assert gpuquota.fit_batch(fits_up_to(100), 100, margin=0.07, maximum=101) == 93
    assert gpuquota.fit_batch(fits_up_to(1), margin=0.9) == 1
    tried = []
    assert gpuquota.fit_batch(fits_up_to(100, tried), start=70, maximum=64) == 64
    assert tried == [64]
    with pytest.raises(gpuquota.InvalidValue, match="does not grow"):
        gpuquota.fit_batch(lambda batch: None, start=1 << 39)


@pytest.mark.parametrize(
    "bad", [{"start": 0}, {"start": 1.5}, {"maximum": 0}, {"margin": 1}, {"margin": "1GiB"}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(gpuquota.InvalidValue, match=next(iter(bad))):
        gpuquota.fit_batch(fits_up_to(1), **bad)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes.",
    ],
)
def test_out_of_memory_is_known_by_its_text_and_through_a_wrapper(text):
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = RuntimeError(text)
    assert gpuquota.fit_batch(fits_up_to(1, error=wrapper), start=2) == 1


def test_any_other_error_is_raised_with_its_batch():
    refusal = RuntimeError("Expected canUse32BitIndexMath(input) to be true")
    with pytest.raises(RuntimeError) as raised:
        gpuquota.fit_batch(fits_up_to(100, error=refusal), start=70)
    assert raised.value is refusal
    assert "at batch 140" in refusal.__notes__[0] and "quota was not the cause" in refusal.__notes__[0]


def test_what_a_failed_try_held_is_freed_before_the_next():
    class Activations:
        pass

    alive = weakref.WeakSet()

    def step(batch):
        assert not alive
        activations = Activations()
        activations.cycle = activations
        alive.add(activations)
        if batch > 2:
            raise MemoryError

    assert gpuquota.fit_batch(step, start=4) == 2


@pytest.mark.slow
def test_buffers_find_their_batch_or_say_what_one_needs(program):
    owner = program()
    owner.execute("job = client.reserve('1GiB'); weights = job.allocate(256 * MiB)")
    assert owner.evaluate("gpuquota.fit_batch(lambda n: job.allocate(n * 10 * MiB), start=70)") == 76
    error = owner.failure("gpuquota.fit_batch(lambda n: job.allocate(n * GiB), start=3)")
    assert (error.requested_bytes, error.used_bytes, error.limit_bytes) == (GiB, 256 * MiB, GiB)
    assert "batch of 1 does not fit: it needs at least 1.2 GiB" in str(error)

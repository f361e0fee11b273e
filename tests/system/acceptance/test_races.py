"""Two processes of one job cannot pass the limit together."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value


@pytest.mark.simulated
def test_of_two_siblings_that_ask_at_once_exactly_one_succeeds(box, allocator):
    first = box.puppet(limit="4GiB", allocator=allocator)
    siblings = [first, first.child()]
    wait_for_value(box.used_bytes, 512 * MiB)  # the pool self-test has left the card
    box.machine.reset_peak()
    box.machine.delay("cuMemAlloc*", 0.02)

    for _ in range(100):
        for sibling in siblings:
            sibling.send("try_alloc", 2 * GiB)
        answers = [sibling.receive() for sibling in siblings]
        assert sorted(result for result, _ in answers) == [SUCCESS, OUT_OF_MEMORY]
        for sibling, (result, pointer) in zip(siblings, answers, strict=True):
            if result == SUCCESS:
                sibling.free(pointer)

    assert box.job_bytes(field="peak_bytes") == 2560 * MiB
    assert box.machine.peak_bytes() == 2560 * MiB + (box.context_bytes if allocator == "pool" else 0)
    wait_for_value(box.job_bytes, 512 * MiB)

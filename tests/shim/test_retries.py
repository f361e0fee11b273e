"""What an allocator that shrinks its size until it fits leaves on stderr."""

from support import OUT_OF_MEMORY, GiB


def test_one_message_for_each_search_and_one_for_a_later_refusal(box, allocator):
    job = box.puppet(limit=4 * GiB, allocator=allocator)
    job.execute("""
        def shrink(size, factor):
            while try_alloc(size)[0]:
                size = int(size * factor)
    """)
    job.shrink(2**57, 0.5)
    assert job.stderr.count("was refused") == 1
    job.shrink(16 * GiB, 0.9)
    assert job.stderr.count("was refused") == 2
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert job.stderr.count("was refused") == 3 and "was refused 1.0 GiB" in job.stderr

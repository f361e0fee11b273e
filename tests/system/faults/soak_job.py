"""One job of the soak: `soak_job.py SEED LIMIT_BYTES CONTEXT_BYTES`.

It writes patterns into blocks and verifies them, printing a dot for each step, until SIGTERM.
"""

import os
import random
import signal
import sys
import time

import puppet_main as cuda

MiB = 1 << 20
OUT_OF_MEMORY = 2
PATTERN_BYTES = 256

rng = random.Random(int(sys.argv[1]))
room_bytes = int(sys.argv[2]) - int(sys.argv[3])
blocks = {}
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))


def take():
    size = rng.choice([4096, MiB, 2 * MiB * rng.randint(1, 16), 2 * MiB * rng.randint(16, 160)])
    free_bytes = cuda.mem_info()[0]
    result, pointer = cuda.try_alloc(size)
    if result:
        assert result == OUT_OF_MEMORY and size > free_bytes, f"{result} for {size} of {free_bytes} free"
        return
    patterns = {offset: rng.randbytes(PATTERN_BYTES) for offset in (0, size // 2, size - PATTERN_BYTES)}
    for offset, pattern in patterns.items():
        cuda.write(pointer + offset, pattern)
    assert pointer not in blocks
    blocks[pointer] = size, patterns
    assert sum(size for size, _ in blocks.values()) <= room_bytes, "past the limit"


def give(pointer):
    for offset, pattern in blocks.pop(pointer)[1].items():
        assert cuda.read(pointer + offset, PATTERN_BYTES) == pattern, "a byte is wrong"
    cuda.free(pointer)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


cuda.open_context()
descriptors_at_start = descriptors()
while not stopping:
    if blocks and rng.random() < 0.45:
        give(rng.choice(list(blocks)))
    else:
        take()
    os.write(1, b".")
    time.sleep(rng.uniform(0.01, 0.1))

for pointer in list(blocks):
    give(pointer)
deadline = time.monotonic() + 60
while descriptors() > descriptors_at_start or cuda.mem_info()[0] != room_bytes:
    assert time.monotonic() < deadline, f"left: {os.listdir('/proc/self/fd')}, {cuda.mem_info()}"
    time.sleep(0.05)

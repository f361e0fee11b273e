"""Runs in a puppet of the soak. A thread takes blocks, writes patterns, verifies and frees them.

It fails on a wrong byte, on a block past its limit, and on a refusal within its guarantee.
"""

import collections
import contextlib
import os
import random
import threading
import time
import traceback

import puppet_main as cuda

MiB = 1 << 20
PAGE_BYTES = 2 * MiB
SLAB_UNIT_BYTES = 32 * MiB
OUT_OF_MEMORY = 2
PATTERN_BYTES = 256
PATIENCE_SECONDS = 600


def _write(pointer, size, rng):
    patterns = {offset: rng.randbytes(PATTERN_BYTES) for offset in (0, size // 2, size - PATTERN_BYTES)}
    for offset, pattern in patterns.items():
        cuda.write(pointer + offset, pattern)
    return patterns


def _verify(pointer, patterns):
    for offset, pattern in patterns.items():
        assert cuda.read(pointer + offset, PATTERN_BYTES) == pattern, "a byte is wrong"


class Blocks:
    """`cuMemAlloc`'s. Up to `sure_bytes` none may be refused, and past `most_bytes` none allowed."""

    def __init__(self, rng, sure_bytes, most_bytes, trusts_free=False):
        self.rng, self.sure_bytes, self.most_bytes = rng, sure_bytes, most_bytes
        self.trusts_free = trusts_free  # nor may one be refused that `cuMemGetInfo` has room for
        self.blocks = {}
        self.small_calls = []  # when each call for less than a page began and ended

    def held_bytes(self, unit_bytes=1):
        return sum(-(-size // unit_bytes) * unit_bytes for size, _ in self.blocks.values())

    def step(self):
        if self.blocks and self.rng.random() < 0.45:
            self.give(self.rng.choice(list(self.blocks)))
        else:
            self.take(self._size())

    def take(self, size):
        sure_bytes = cuda.mem_info()[0] if self.trusts_free else 0
        sure_bytes = max(sure_bytes, self.sure_bytes - self.held_bytes(PAGE_BYTES))
        began = time.monotonic()
        pointer, refusal = self._allocate(size)
        if size < PAGE_BYTES:
            self.small_calls.append((began, time.monotonic()))
        if refusal:
            assert size > sure_bytes, f"{size} bytes of a sure {sure_bytes} were refused: {refusal}"
            return False
        assert pointer not in self.blocks
        # After a resize it may be over its limit, and a block in a page that it has takes nothing more.
        has_page = size < PAGE_BYTES and pointer // PAGE_BYTES in {each // PAGE_BYTES for each in self.blocks}
        self.blocks[pointer] = size, _write(pointer, size, self.rng)
        assert has_page or self.held_bytes() <= self.most_bytes, "past the limit"
        return True

    def give(self, pointer):
        _verify(pointer, self.blocks.pop(pointer)[1])
        self._free(pointer)

    def clear(self):
        for pointer in list(self.blocks):
            self.give(pointer)

    def _size(self):
        pages = self.most_bytes // PAGE_BYTES
        counts = 1, self.rng.randint(1, 16), self.rng.randint(16, pages * 5 // 8)
        return self.rng.choice([4096, *(count * PAGE_BYTES for count in counts)])

    def _allocate(self, size):
        result, pointer = cuda.try_alloc(size)
        assert result in (0, OUT_OF_MEMORY), result
        return pointer, result and "out of memory"

    def _free(self, pointer):
        cuda.free(pointer)


class Unmanaged(Blocks):
    """Has no limit but its own restraint."""

    def take(self, size):
        return self.held_bytes(PAGE_BYTES) + max(size, PAGE_BYTES) <= self.most_bytes and super().take(size)


class Buffers(Blocks):
    """`Job.allocate`'s. Each fills a slab, so that their sizes are what the card holds."""

    def __init__(self, job, *arguments):
        super().__init__(*arguments)
        self.job, self.buffers = job, {}

    def _size(self):
        return SLAB_UNIT_BYTES * self.rng.randint(1, 10)

    def _allocate(self, size):
        import gpuquota

        try:
            buffer = self.job.allocate(size)
        except (gpuquota.QuotaExceeded, gpuquota.DeviceFull) as error:
            return None, str(error)
        self.buffers[buffer.ptr] = buffer
        return buffer.ptr, None

    def _free(self, pointer):
        self.buffers.pop(pointer).free()


class Weights:
    """A shared buffer, which whoever comes first fills. It is never guaranteed."""

    def __init__(self, job, rng, size):
        self.job, self.rng, self.size, self.buffer = job, rng, size, None
        self.pattern = random.Random(size).randbytes(PATTERN_BYTES)

    def held_bytes(self):
        return self.size if self.buffer else 0

    def step(self):
        import gpuquota

        if self.buffer is None:
            try:
                self.buffer = self.job.share("weights", self.size, self._fill, timeout=2)
            except (gpuquota.DeviceFull, gpuquota.NoSuchBuffer):
                return
        _verify(self.buffer.ptr, {0: self.pattern})
        if self.rng.random() < 0.3:
            self.clear()

    def clear(self):
        if self.buffer:
            self.buffer.free()
        self.buffer = None

    def _fill(self, buffer):
        cuda.write(buffer.ptr, self.pattern)


class Program:
    def __init__(self, seed):
        self.rng, self.stocks = random.Random(seed), {}
        self.steps, self.failure = 0, None
        self._turn = threading.Lock()
        self._turn.acquire()
        self._running = threading.Event()

    def use_blocks(self, *room):
        cuda.open_context()
        self.stocks["blocks"] = Blocks(self.rng, *room)

    def use_unmanaged_blocks(self, most_bytes):
        cuda.open_context()
        self.stocks["blocks"] = Unmanaged(self.rng, 0, most_bytes)

    def use_api(self, limit_bytes, sure_bytes, weights_bytes, name):
        """The first buffer makes the process's context, unless it has one."""
        import gpuquota

        self.job = gpuquota.Client(timeout=PATIENCE_SECONDS).reserve(limit_bytes, name=name)
        self.job.allocate(SLAB_UNIT_BYTES).free()
        self.stocks["buffers"] = Buffers(self.job, self.rng, sure_bytes, limit_bytes)
        self.stocks["weights"] = Weights(self.job, self.rng, weights_bytes)

    def begin(self):
        threading.Thread(target=self._work, daemon=True).start()
        self.resume()

    def pause(self):
        self._running.clear()
        self._turn.acquire()

    def resume(self):
        self._running.set()
        self._turn.release()

    def progress(self):
        assert not self.failure, self.failure
        return self.steps

    def was_in_small_call(self, moment):
        with self._turn:
            return any(began <= moment <= ended for began, ended in self.stocks["blocks"].small_calls)

    def holdings(self):
        return {kind: stock.held_bytes() for kind, stock in self.stocks.items()}

    def clear(self, *kinds):
        for kind in kinds or self.stocks:
            self.stocks[kind].clear()

    def take(self, kind, size):
        return self.stocks[kind].take(size)

    def set_room(self, sure_bytes, most_bytes):
        self.pause()
        self.stocks["blocks"].sure_bytes, self.stocks["blocks"].most_bytes = sure_bytes, most_bytes
        self.resume()

    def descriptors(self):
        """How many are open on each kind of thing."""
        kinds = collections.Counter()
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                kinds[os.readlink(f"/proc/self/fd/{fd}").partition(":[")[0]] += 1
        return kinds

    def _work(self):
        try:
            cuda.open_context()
            while self._running.wait():
                with self._turn:
                    self.rng.choice(list(self.stocks.values())).step()
                    self.steps += 1
                time.sleep(self.rng.uniform(0.01, 0.1))
        except BaseException:
            self.failure = traceback.format_exc()

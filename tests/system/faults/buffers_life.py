"""As life.py, for a job that the Python API reserves: a buffer, and with `shared` also one that has a name.

It lives on after it has closed the job, so nothing comes back merely because the process has ended.
"""

import contextlib
import ctypes
import json
import os
import sys

import puppet_main as cuda

import gpuquota

MiB = 1 << 20
failures = []


@contextlib.contextmanager
def noting(what):
    try:
        yield
    except gpuquota.Error as error:
        failures.append([what, str(error)])


def buffer(job, size, **options):
    pattern = size.to_bytes(8) * 8
    with noting("allocate"):
        made = job.allocate(size, **options)
        if result := cuda.call("cuMemcpyHtoD_v2", made.ptr + size - 64, pattern, 64):
            failures.append(["cuMemcpyHtoD_v2", result])
        if made.name:
            with noting("publish"):
                made.publish()
        return made, not result and pattern
    return None, None


def release(made, pattern):
    data = ctypes.create_string_buffer(64)
    if pattern and not cuda.call("cuMemcpyDtoH_v2", data, made.ptr + made.nbytes - 64, 64):
        assert data.raw == pattern, "a byte is wrong"
    if made:
        with noting("free"):
            made.free()


def pause():
    print(json.dumps(failures), flush=True)
    sys.stdin.readline()


def work(job):
    buffers = [buffer(job, 600 * MiB)]
    if "shared" in sys.argv:
        buffers.append(buffer(job, 20 * MiB, name="weights"))
    with noting("allocate"), contextlib.suppress(gpuquota.QuotaExceeded):
        job.allocate(2050 * MiB)
        raise AssertionError("past the limit")
    pause()
    for each in buffers:
        release(*each)


if result := cuda.try_open():
    failures.append(["context", result])
    cuda.open_context()  # so that the test knows what the process has on the card beside its job
with gpuquota.Client().reserve("2GiB", allocator=sys.argv[1]) as job:
    work(job)
pause()
os._exit(0)  # a sweep has hundreds of lives, and Python's own way out is a good part of each

"""A job's whole life, from cuInit to its exit, taking memory in each of the common ways.

It goes on past a call that fails, as a program that handles errors does. It prints what failed at its
fullest and again once it has let go, and each time waits for a line on stdin.
"""

import ctypes
import json
import sys
from ctypes import byref, c_size_t

import puppet_main as cuda

MiB = 1 << 20
failures = []


def call(name, *arguments):
    if result := cuda.call(name, *arguments):
        failures.append([name, result])
    return not result


def make(name, *arguments):
    value = ctypes.c_uint64()
    return value.value if call(name, byref(value), *arguments) else None


def block(size):
    pattern = size.to_bytes(8) * 8
    pointer = make("cuMemAlloc_v2", size)
    written = pointer and call("cuMemcpyHtoD_v2", pointer + size - 64, pattern, 64)
    return pointer, size, written and pattern


def release(pointer, size, pattern):
    data = ctypes.create_string_buffer(64)
    if pattern and call("cuMemcpyDtoH_v2", data, pointer + size - 64, 64):
        assert data.raw == pattern, "a byte is wrong"
    if pointer:
        call("cuMemFree_v2", pointer)


def pause():
    print(json.dumps(failures), flush=True)
    sys.stdin.readline()


def work():
    blocks = [block(size) for size in (4096, 20 * MiB, 600 * MiB)]
    ordered = make("cuMemAllocAsync", 64 * MiB, 0)
    pinned_on_gpu_0 = (ctypes.c_int * 8)(1, 0, 1, 0)
    handle = make("cuMemCreate", 32 * MiB, pinned_on_gpu_0, 0)
    call("cuMemGetInfo_v2", byref(c_size_t()), byref(c_size_t()))
    assert cuda.try_alloc(2048 * MiB)[0], "past the limit"
    pause()
    for each in blocks:
        release(*each)
    if ordered:
        call("cuMemFreeAsync", ordered, 0)
    if handle:
        call("cuMemRelease", handle)
    call("cuCtxSynchronize")


context = call("cuInit", 0) and make("cuDevicePrimaryCtxRetain", 0)
if context and call("cuCtxSetCurrent", context):
    work()
else:
    pause()
if context:
    call("cuDevicePrimaryCtxRelease_v2", 0)
pause()

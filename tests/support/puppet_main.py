"""The program inside a puppet: an ordinary CUDA client that does what a test tells it.

Every function here is a method of `Puppet`. It uses ctypes, because cuda-python is slow to import.
"""

import ctypes
import functools
import os
import pickle
import socket
import subprocess
import sys
import traceback
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *args):
    """Calls the driver by exported name, and returns its result. A plain int travels as 64 bits."""
    return getattr(driver(), name)(*(c_uint64(a) if isinstance(a, int) else a for a in args))


def must(name, *args):
    result = call(name, *args)
    assert result == 0, f"{name} gave {result}"


def out(name, *args, kind=c_uint64):
    """Calls a function whose first argument is its output. Returns (result, output)."""
    value = kind()
    return call(name, byref(value), *args), value.value


def get(name, *args, kind=c_uint64):
    """As `out`, for a call that must succeed."""
    result, value = out(name, *args, kind=kind)
    assert result == 0, f"{name} gave {result}"
    return value


def try_open(ordinal=0):
    """Initialises CUDA and makes a device's primary context current. Returns the first failure, or 0."""
    if result := call("cuInit", 0):
        return result
    result, context = out("cuDevicePrimaryCtxRetain", ordinal)
    return result or call("cuCtxSetCurrent", context)


def open_context(ordinal=0):
    result = try_open(ordinal)
    assert result == 0, f"opening a context gave {result}"


def try_alloc(size):
    """Returns (result, pointer)."""
    return out("cuMemAlloc_v2", size)


def alloc(size):
    return get("cuMemAlloc_v2", size)


def free(pointer):
    must("cuMemFree_v2", pointer)


def mem_info():
    """Returns (free, total)."""
    free_bytes, total_bytes = c_size_t(), c_size_t()
    must("cuMemGetInfo_v2", byref(free_bytes), byref(total_bytes))
    return free_bytes.value, total_bytes.value


def write(pointer, data):
    must("cuMemcpyHtoD_v2", pointer, data, len(data))


def read(pointer, size):
    data = ctypes.create_string_buffer(size)
    must("cuMemcpyDtoH_v2", data, pointer, size)
    return data.raw


def evaluate(expression, **names):
    globals().update(names)
    return eval(expression, globals())


def execute(source, **names):
    """Runs statements here. A function that they define becomes a method of the puppet too."""
    globals().update(names)
    exec(source, globals())


def _start_child(address, how, variables):
    if how == "spawn":
        subprocess.Popen([sys.executable, __file__, address], env=os.environ | variables)
    elif os.fork() == 0:
        os.environ.update(variables)
        try:
            _serve(address)
        finally:
            os._exit(0)


_channels = []


def _serve(address):
    for inherited in _channels:  # or a forked child would hide its parent's death from the test
        os.close(inherited)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        _channels[:] = [link.fileno()]
        requests = link.makefile("rb")
        while True:
            try:
                name, args, names = pickle.load(requests)
            except (EOFError, ConnectionError):
                return
            try:
                answer = True, globals()[name](*args, **names)
            except Exception:
                answer = False, traceback.format_exc()
            link.sendall(pickle.dumps(answer))


__all__ = ["byref", "c_int", "c_size_t", "c_uint", "c_uint64", "c_void_p"]  # at hand for `execute`

if __name__ == "__main__":
    _serve(sys.argv[1])

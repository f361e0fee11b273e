import pytest

_PRELUDE = """
import threading, gpuquota
MiB, GiB = 1 << 20, 1 << 30
client = gpuquota.Client(timeout=60)

def failure(source):
    try:
        exec(source, globals())
    except Exception as error:
        return error
    raise AssertionError(f"{source} raised nothing")

def new_stream():
    return get("cuStreamCreate", 1)  # non-blocking: not ordered with the default stream

def write_later(pointer, data, stream):
    pinned = get("cuMemAllocHost_v2", len(data))
    ctypes.memmove(pinned, data, len(data))
    must("cuMemcpyHtoDAsync_v2", pointer, pinned, len(data), stream)
"""


@pytest.fixture
def program(box):
    """Starts a puppet that has `gpuquota`, a `client`, and `failure(source)`, which returns the error."""

    def start(*, context=False, **keywords):
        puppet = box.puppet(context=context, **keywords)
        puppet.execute(_PRELUDE)
        return puppet

    return start

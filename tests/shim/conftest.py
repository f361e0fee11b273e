"""Calls that these tests add to a puppet."""

import pytest

CALLS = """
def address_range(pointer):
    base, size = c_uint64(), c_size_t()
    return call("cuMemGetAddressRange_v2", byref(base), byref(size), pointer), base.value, size.value

def attribute(number, pointer):
    return out("cuPointerGetAttribute", number, pointer)

def attributes(numbers, pointer):
    values = [c_uint64() for _ in numbers]
    places = (c_void_p * len(values))(*map(ctypes.addressof, values))
    result = call("cuPointerGetAttributes", len(values), (c_int * len(values))(*numbers), places, pointer)
    return result, [value.value for value in values]

class IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]

def share(pointer):
    handle = IpcHandle()
    must("cuIpcGetMemHandle", byref(handle), pointer)
    return bytes(handle)

def open_shared(data):
    return out("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(data), 1)

def write_later(pointer, data, stream):
    host = get("cuMemAllocHost_v2", len(data))
    ctypes.memmove(host, data, len(data))
    must("cuMemcpyHtoDAsync_v2", pointer, host, len(data), stream)
"""


@pytest.fixture
def start(box):
    """`box.puppet`, with the calls above. `start(parent)` starts a child of that puppet."""

    def start(parent=None, **keywords):
        puppet = parent.child(**keywords) if parent else box.puppet(**keywords)
        puppet.execute(CALLS)
        return puppet

    return start

"""More calls for a puppet: every way to take device memory but cuMemAlloc. See paths.py.

A function named `try_…` returns (result, output), or the result alone; the others must succeed.
"""

import array
import os
import socket
from ctypes import Structure, byref, c_char, c_int, c_size_t, c_uint, c_uint64, c_void_p

from puppet_main import call, get, must, out

DEVICE, HOST, HOST_NUMA = 1, 2, 3
PINNED = 1
POSIX_FD = 1
RELEASE_THRESHOLD, RESERVED_CURRENT = 4, 5
FLOAT = 0x20


class PoolProps(Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("rest", c_char * 72),
    )


class HandleProps(Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32", c_void_p),
        ("compression", c_char * 2),
        ("usage", c_char * 6),
    )


class AllocNode(Structure):
    _fields_ = (
        ("pool", PoolProps),
        ("access", c_void_p),
        ("access_count", c_size_t),
        ("size", c_size_t),
        ("pointer", c_uint64),
    )


def _descriptor(integer, dimensions):
    fields = [(name, integer) for name in ("width", "height", "depth")[:dimensions]]
    fields += [("format", c_int), ("channels", c_uint), ("flags", c_uint)]
    return type("Descriptor", (Structure,), {"_fields_": fields})


# Streams and pools


def stream(flags=1):
    return get("cuStreamCreate", flags)


def sync(stream=0):
    must("cuStreamSynchronize", stream)


def try_async(size, stream=0, pool=None, suffix=""):
    if pool is None:
        return out(f"cuMemAllocAsync{suffix}", size, stream)
    return out(f"cuMemAllocFromPoolAsync{suffix}", size, pool, stream)


def alloc_async(*args, **names):
    result, pointer = try_async(*args, **names)
    assert result == 0, f"the allocation gave {result}"
    return pointer


def free_async(pointer, stream=0, suffix=""):
    must(f"cuMemFreeAsync{suffix}", pointer, stream)


def default_pool(ordinal=0):
    return get("cuDeviceGetDefaultMemPool", ordinal)


def create_pool(location=DEVICE, ordinal=0, shareable=False):
    return get("cuMemPoolCreate", byref(PoolProps(PINNED, POSIX_FD * shareable, location, ordinal)))


def keep_everything(pool):
    must("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    return pool


def pool_reserved(pool):
    value = c_uint64()
    must("cuMemPoolGetAttribute", pool, RESERVED_CURRENT, byref(value))
    return value.value


def export_pool(pool):
    return get("cuMemPoolExportToShareableHandle", pool, POSIX_FD, 0, kind=c_int)


def export_pointer(pointer):
    blob = (c_char * 64)()
    must("cuMemPoolExportPointer", blob, pointer)
    return blob.raw


def import_pointer(descriptor, blob):
    pool = get("cuMemPoolImportFromShareableHandle", descriptor, POSIX_FD, 0)
    os.close(descriptor)
    return pool, get("cuMemPoolImportPointer", pool, blob)


# Virtual memory


def try_create(size, location=DEVICE, ordinal=0, shareable=False, tiles=False):
    props = HandleProps(PINNED, POSIX_FD * shareable, location, ordinal, usage=b"\1" * tiles)
    return out("cuMemCreate", size, byref(props), 0)


def create(*args, **names):
    result, handle = try_create(*args, **names)
    assert result == 0, f"cuMemCreate gave {result}"
    return handle


def reserve(size):
    return get("cuMemAddressReserve", size, 0, 0, 0)


def map_handle(handle, size, address=None):
    address = address or reserve(size)
    must("cuMemMap", address, size, 0, handle, 0)
    must("cuMemSetAccess", address, size, (c_int * 3)(DEVICE, 0, 3), 1)
    return address


def export_handle(handle):
    return get("cuMemExportToShareableHandle", handle, POSIX_FD, 0, kind=c_int)


def import_handle(descriptor):
    return get("cuMemImportFromShareableHandle", descriptor, POSIX_FD)


def close(descriptor):
    os.close(descriptor)


def offer(address):
    """Listens for `give`, and `take` then returns the descriptor."""
    global _mailbox
    _mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    _mailbox.bind(address)


def give(address, descriptor):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        link.sendmsg([b"."], [rights], 0, address)


def take():
    return socket.recv_fds(_mailbox, 1, 1)[1][0]


# Pitched memory and arrays, all of floats


def try_pitched(width_bytes, height, name="cuMemAllocPitch_v2"):
    pointer, pitch = c_uint64(), c_uint64()
    return call(name, byref(pointer), byref(pitch), width_bytes, height, 4), pointer.value, pitch.value


def try_array(width, height, name="cuArrayCreate_v2"):
    integer = c_size_t if name.endswith("_v2") else c_uint
    return out(name, byref(_descriptor(integer, 2)(width, height, FLOAT, 1)))


def try_array3d(width, height, depth, flags=0, name="cuArray3DCreate_v2"):
    integer = c_size_t if name.endswith("_v2") else c_uint
    return out(name, byref(_descriptor(integer, 3)(width, height, depth, FLOAT, 1, flags)))


def try_mipmap(width, height, levels, flags=0):
    descriptor = _descriptor(c_size_t, 3)(width, height, 0, FLOAT, 1, flags)
    return out("cuMipmappedArrayCreate", byref(descriptor), levels)


def back_array(handle, tiles):
    """Maps a deferred array onto the handle `tiles`, or unmaps it if that is 0."""
    info = (c_uint64 * 12)()
    info[1], info[7], info[8], info[10] = handle, 1 if tiles else 2, tiles, 1
    must("cuMemMapArrayAsync", info, 1, 0)
    sync()


# Graphs


def graph(*steps, ordinals=()):
    """A chain of nodes: a positive step allocates that size, and step -n frees the nth allocation.

    Returns (graph, pointers).
    """
    made, last, pointers = get("cuGraphCreate", 0), None, []
    for step in steps:
        after = (byref(c_uint64(last)), 1) if last else (0, 0)
        if step > 0:
            ordinal = ordinals[len(pointers)] if ordinals else 0
            node = AllocNode(PoolProps(PINNED, 0, DEVICE, ordinal), size=step)
            last = get("cuGraphAddMemAllocNode", made, *after, byref(node))
            pointers.append(node.pointer)
        else:
            last = get("cuGraphAddMemFreeNode", made, *after, pointers[-step - 1])
    return made, pointers


def parent_of(child):
    """A graph that owns `child` as its only node."""
    parent, params = get("cuGraphCreate", 0), (c_uint64 * 32)()
    params[0], params[2], params[3] = 4, child, 1
    get("cuGraphAddNode_v2", parent, 0, 0, 0, params)
    return parent


def try_instantiate(graph, name="cuGraphInstantiateWithFlags", flags=0):
    if "WithParams" in name:
        return out(name, graph, (c_uint64 * 4)(flags))
    return out(name, graph, *([flags] if "WithFlags" in name else [0, 0, 0]))


def instantiate(*args, **names):
    result, executable = try_instantiate(*args, **names)
    assert result == 0, f"instantiating gave {result}"
    return executable


def try_launch(executable, stream=0, name="cuGraphLaunch"):
    result = call(name, executable, stream)
    must("cuCtxSynchronize")
    return result


def begin_capture(stream, mode=0):
    must("cuStreamBeginCapture_v2", stream, mode)


def end_capture(stream):
    captured = c_uint64()
    must("cuStreamEndCapture", stream, byref(captured))
    return captured.value

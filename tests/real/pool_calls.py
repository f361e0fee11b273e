"""The driver calls that the probes are made of. They run inside a puppet, with no shim.

cuda-python builds the structures, so that no layout is spelled out by hand.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import threading
import time

import psutil
import pynvml
from cuda.bindings import driver as cu

BY_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ON_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
READ_WRITE = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }\n\0"
MARK = signal.SIGRTMAX - 7  # any signal: none is sent without O_ASYNC

_mailboxes = {}
_children = {}


class DriverError(Exception):
    pass


def checked(answer):
    result, *values = answer
    if result != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(result.name)
    return values[0] if values else None


def attempt(name, *args):
    """Calls a function of this module. Returns "ok", or the name of the driver's error."""
    try:
        globals()[name](*args)
    except DriverError as error:
        return str(error)
    return "ok"


def timed(name, *args):
    """Calls a function of this module. Returns (its result, milliseconds)."""
    start = time.perf_counter()
    return globals()[name](*args), 1000 * (time.perf_counter() - start)


def device_count():
    checked(cu.cuInit(0))
    return checked(cu.cuDeviceGetCount())


def footprint():
    """Returns (bytes of address space, open descriptors)."""
    process = psutil.Process()
    return process.memory_info().vms, process.num_fds()


def _access(device=0):
    access = cu.CUmemAccessDesc()
    access.location.type, access.location.id, access.flags = ON_DEVICE, device, READ_WRITE
    return [access]


# The exporter


def create_pool(max_bytes, device=0):
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.handleTypes = BY_DESCRIPTOR
    properties.location.type, properties.location.id = ON_DEVICE, device
    properties.maxSize = max_bytes
    return int(checked(cu.cuMemPoolCreate(properties)))


def pool_alloc(pool, size):
    pointer = checked(cu.cuMemAllocFromPoolAsync(size, pool, 0))
    checked(cu.cuStreamSynchronize(0))
    return int(pointer)


def pool_free(pointer):
    checked(cu.cuMemFreeAsync(pointer, 0))
    checked(cu.cuStreamSynchronize(0))


def destroy_pool(pool):
    checked(cu.cuMemPoolDestroy(pool))


def trim_pool(pool):
    checked(cu.cuMemPoolTrimTo(pool, 0))


def reserved_bytes(pool):
    attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    return int(checked(cu.cuMemPoolGetAttribute(pool, attribute)))


def export_pool(pool):
    return int(checked(cu.cuMemPoolExportToShareableHandle(pool, BY_DESCRIPTOR, 0)))


def export_pointer(pointer):
    data = checked(cu.cuMemPoolExportPointer(pointer))
    return ctypes.string_at(data.getPtr(), 64)


def export_handle(size):
    """The descriptor of a new cuMemCreate handle."""
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = BY_DESCRIPTOR
    properties.location.type, properties.location.id = ON_DEVICE, 0
    handle = checked(cu.cuMemCreate(size, properties, 0))
    return int(checked(cu.cuMemExportToShareableHandle(handle, BY_DESCRIPTOR, 0)))


def closes_on_exec(descriptor):
    return not os.get_inheritable(descriptor)


# Between the two


def open_mailbox(path):
    _mailboxes[path] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    _mailboxes[path].bind(path)
    os.chmod(path, 0o777)


def post(path, descriptor):
    """Sends the descriptor, and closes it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.connect(path)
        socket.send_fds(link, [b"."], [descriptor])
    os.close(descriptor)


def collect(path):
    with _mailboxes.pop(path) as mailbox:
        return socket.recv_fds(mailbox, 1, 1)[1][0]


def close_descriptor(descriptor):
    os.close(descriptor)


# The importer


def import_pool(descriptor):
    pool = checked(cu.cuMemPoolImportFromShareableHandle(descriptor, BY_DESCRIPTOR, 0))
    checked(cu.cuMemPoolSetAccess(pool, _access(), 1))
    return int(pool)


def import_pointer(pool, blob):
    data = cu.CUmemPoolPtrExportData()
    ctypes.memmove(data.getPtr(), blob, 64)
    return int(checked(cu.cuMemPoolImportPointer(pool, data)))


def import_slab(descriptor, blob):
    pool = import_pool(descriptor)
    return pool, import_pointer(pool, blob)


def import_handle(descriptor, size):
    handle = checked(cu.cuMemImportFromShareableHandle(descriptor, BY_DESCRIPTOR))
    pointer = checked(cu.cuMemAddressReserve(size, 0, 0, 0))
    checked(cu.cuMemMap(pointer, size, 0, handle, 0))
    checked(cu.cuMemSetAccess(pointer, size, _access(), 1))
    return int(pointer)


def drop_slab(pool, pointer):
    checked(cu.cuMemFree(pointer))
    destroy_pool(pool)


def fill(pointer, value, size):
    checked(cu.cuMemsetD8(pointer, value, size))
    checked(cu.cuCtxSynchronize())


def values_at(pointer, size=4096):
    """The distinct bytes there."""
    data = bytearray(size)
    checked(cu.cuMemcpyDtoH(data, pointer, size))
    return sorted(set(data))


def address_range(pointer):
    result, base, size = cu.cuMemGetAddressRange(pointer)
    return result.name if result != cu.CUresult.CUDA_SUCCESS else (int(base), size)


def get_ipc_handle(pointer):
    checked(cu.cuIpcGetMemHandle(pointer))


def rdma_capable(pointer):
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    result, capable = cu.cuPointerGetAttribute(attribute, pointer)
    return result.name if result != cu.CUresult.CUDA_SUCCESS else bool(capable)


def _begin_capture():
    stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    return stream


def fill_by_graph(pointer, value, size):
    stream = _begin_capture()
    checked(cu.cuMemsetD8Async(pointer, value, size, stream))
    graph = checked(cu.cuStreamEndCapture(stream))
    checked(cu.cuGraphLaunch(checked(cu.cuGraphInstantiate(graph, 0)), stream))
    checked(cu.cuStreamSynchronize(stream))


def import_while_capturing(descriptor, blob, relaxed):
    stream = _begin_capture()
    if relaxed:
        checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    imported = attempt("import_slab", descriptor, blob)
    return {
        "import": imported,
        "capture_survives": cu.cuStreamEndCapture(stream)[0] == cu.CUresult.CUDA_SUCCESS,
    }


def mark(descriptor):
    """The mark belongs to the open file, so a duplicate has it and a file opened anew does not."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, MARK)
    except OSError as error:
        return error.strerror
    return "ok"


def _is_marked(descriptor):
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETSIG) == MARK
    except OSError:
        return False


def open_descriptors():
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own has been closed
            found[descriptor] = {
                "file": os.readlink(f"/proc/self/fd/{descriptor}"),
                "closes_on_exec": closes_on_exec(descriptor),
                "same_open_file": _is_marked(descriptor),
            }
    return found


def start_idle_child(how):
    """Returns its pid once it has settled. It makes no CUDA call, as a loader's worker makes none."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            if how == "executed":
                os.dup2(theirs.fileno(), 0)
                os.dup2(theirs.fileno(), 1)
                os.execvp("cat", ["cat"])
            if how == "forked_and_closed":
                for descriptor in filter(_is_marked, open_descriptors()):
                    os.close(descriptor)
            while data := theirs.recv(1):
                theirs.send(data)
        finally:
            os._exit(0)
    theirs.close()
    ours.send(b".")
    assert ours.recv(1) == b".", "the child did not start"
    _children[pid] = ours
    return pid


def end_child(pid):
    _children.pop(pid).close()
    os.waitpid(pid, 0)


def enter_namespaces():
    """This process's later children get their own pid, mount and IPC namespaces, as in a container."""
    new_pids, new_mounts, new_ipc = 0x20000000, 0x00020000, 0x08000000
    return ctypes.CDLL(None).unshare(new_pids | new_mounts | new_ipc) == 0


# A neighbour that launches kernels


class _Launcher(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.context = checked(cu.cuCtxGetCurrent())
        self.kernel = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(EMPTY_KERNEL)), b"nothing"))
        self.longest_seconds = 0.0
        self.launch()

    def launch(self):
        checked(cu.cuLaunchKernel(self.kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
        checked(cu.cuCtxSynchronize())

    def run(self):
        checked(cu.cuCtxSetCurrent(self.context))
        while True:
            start = time.perf_counter()
            self.launch()
            self.longest_seconds = max(self.longest_seconds, time.perf_counter() - start)


def keep_launching():
    global _launcher
    _launcher = _Launcher()
    _launcher.start()


def longest_launch_ms():
    """Since the last call."""
    longest_seconds, _launcher.longest_seconds = _launcher.longest_seconds, 0.0
    return 1000 * longest_seconds


# NVML


def _card():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def process_list_ms(samples):
    card = _card()
    times = []
    for _ in range(samples):
        start = time.perf_counter()
        pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        times.append(1000 * (time.perf_counter() - start))
    return times


def nvml_process_bytes():
    card = _card()
    return {
        process.pid: process.usedGpuMemory for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    }


def describe_card():
    card = _card()
    return {
        "name": pynvml.nvmlDeviceGetName(card),
        "total_bytes": pynvml.nvmlDeviceGetMemoryInfo(card).total,
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "cuda": checked(cu.cuDriverGetVersion()),
        "kernel": os.uname().release,
    }

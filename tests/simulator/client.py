"""Runs inside a puppet: real cuda-python and pynvml, with handles as plain integers."""

import ctypes
import os
import socket

from cuda.bindings import driver as api

FD = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
NOWHERE, DEVICE, HOST, HOST_NUMA = 0, 1, 2, 3
MANAGED = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_MANAGED


def plain(value):
    return int(value) if hasattr(value, "__int__") else value


def checked(answer):
    assert answer[0] == 0, answer[0].name
    return answer[1] if len(answer) == 2 else answer[1:]


def cu(name, *arguments):
    """The output of a call that must succeed."""
    output = checked(getattr(api, name)(*arguments))
    return tuple(map(plain, output)) if isinstance(output, tuple) else plain(output)


def short(answer):
    return answer[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def result(name, *arguments):
    """Such as "SUCCESS" or "OUT_OF_MEMORY"."""
    return short(getattr(api, name)(*arguments))


def attempt(function, *arguments, **keywords):
    """The same for a function of this file."""
    try:
        globals()[function](*arguments, **keywords)
    except AssertionError as error:
        return str(error).removeprefix("CUDA_ERROR_")
    return "SUCCESS"


def put(pointer, data):
    cu("cuMemcpyHtoD", pointer, data, len(data))


def fetch(pointer, size):
    data = bytearray(size)
    cu("cuMemcpyDtoH", data, pointer, size)
    return bytes(data)


def peek(address, size):
    return ctypes.string_at(address, size)


def poke(address, data):
    ctypes.memmove(address, data, len(data))


def pointer_attribute(name, pointer):
    return cu(
        "cuPointerGetAttribute", getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), pointer
    )


def set_limit(name, value):
    cu("cuCtxSetLimit", getattr(api.CUlimit, f"CU_LIMIT_{name}"), value)


def visible_uuids():
    cu("cuInit", 0)
    return [bytes(checked(api.cuDeviceGetUuid(n)).bytes).hex() for n in range(cu("cuDeviceGetCount"))]


def located(properties, kind, index):
    properties.location.type = api.CUmemLocationType(kind)
    properties.location.id = index
    return properties


def pool_properties(kind=DEVICE):
    properties = located(api.CUmemPoolProps(), kind, 0)
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    return properties


def make_pool(max_bytes=0, shared=True, kind=DEVICE, managed=False):
    properties = pool_properties(kind)
    if managed:
        properties.allocType = MANAGED
    properties.maxSize = max_bytes
    if shared:
        properties.handleTypes = FD
    return cu("cuMemPoolCreate", properties)


def managed_pool_call(name, kind, *pool):
    properties = pool_properties(kind)
    return cu(name, properties.location, MANAGED, *pool)


def pool_figure(pool, name):
    return cu("cuMemPoolGetAttribute", pool, getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}"))


def set_threshold(pool, size):
    threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    cu("cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(size))


def export_pool(pool):
    return cu("cuMemPoolExportToShareableHandle", pool, FD, 0)


def import_pool(descriptor):
    return cu("cuMemPoolImportFromShareableHandle", descriptor, FD, 0)


def as_bytes(handle):
    return ctypes.string_at(handle.getPtr(), 64)


def from_bytes(kind, data):
    handle = kind()
    poke(handle.getPtr(), data)
    return handle


def export_pointer(pointer):
    return as_bytes(checked(api.cuMemPoolExportPointer(pointer)))


def import_pointer(pool, data):
    return cu("cuMemPoolImportPointer", pool, from_bytes(api.CUmemPoolPtrExportData, data))


def ipc_handle(pointer):
    return as_bytes(checked(api.cuIpcGetMemHandle(pointer)))


def ipc_open(data):
    return cu("cuIpcOpenMemHandle", from_bytes(api.CUipcMemHandle, data), 1)


def access_for(kind, index):
    access = located(api.CUmemAccessDesc(), kind, index)
    access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return [access]


def allow_pool(pool, index):
    cu("cuMemPoolSetAccess", pool, access_for(DEVICE, index), 1)


def create(size, kind=DEVICE, index=0, usage=0):
    properties = located(api.CUmemAllocationProp(), kind, index)
    properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = FD
    properties.allocFlags.usage = usage
    return cu("cuMemCreate", size, properties, 0)


def allow(pointer, size, kind=DEVICE, index=0):
    cu("cuMemSetAccess", pointer, size, access_for(kind, index), 1)


def map_all(handle, size):
    pointer = cu("cuMemAddressReserve", size, 0, 0, 0)
    cu("cuMemMap", pointer, size, 0, handle, 0)
    allow(pointer, size)
    return pointer


def export_handle(handle):
    return cu("cuMemExportToShareableHandle", handle, FD, 0)


def import_handle(descriptor):
    return cu("cuMemImportFromShareableHandle", descriptor, FD)


def make_array(width, height, levels=0):
    shape = api.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.NumChannels = width, height, 1
    shape.Format = api.CUarray_format.CU_AD_FORMAT_FLOAT
    return cu("cuMipmappedArrayCreate", shape, levels) if levels else cu("cuArray3DCreate", shape)


def bind_new_array(size):
    """A deferred array on physical memory whose handle has been released."""
    shape = api.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.NumChannels, shape.Flags = 16, 1, api.CUDA_ARRAY3D_DEFERRED_MAPPING
    shape.Format = api.CUarray_format.CU_AD_FORMAT_FLOAT
    array, handle = cu("cuArray3DCreate", shape), create(size, usage=api.CU_MEM_CREATE_USAGE_TILE_POOL)
    change = api.CUarrayMapInfo()
    change.resource.array, change.memHandle.memHandle, change.deviceBitMask = array, handle, 1
    change.memOperationType = api.CUmemOperationType.CU_MEM_OPERATION_TYPE_MAP
    cu("cuMemMapArrayAsync", [change], 1, 0)
    cu("cuMemRelease", handle)
    return array


def make_green_context():
    whole = checked(api.cuDeviceGetDevResource(0, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    return cu("cuGreenCtxCreate", cu("cuDevResourceGenerateDesc", [whole], 1), 0, 1)


def launch(function):
    cu("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)


def function_attribute(function, name, *value):
    attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    if value:
        return result("cuFuncSetAttribute", function, attribute, *value)
    return cu("cuFuncGetAttribute", attribute, function)


def set_kernel_attribute(kernel, name, value):
    cu(
        "cuKernelSetAttribute",
        getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"),
        value,
        kernel,
        0,
    )


def queue_copy_on_host(stream, target, source):
    """A host function that copies a byte."""
    global _copy
    _copy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: ctypes.memmove(target, source, 1) and None)
    assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(ctypes.c_void_p(stream), _copy, None) == 0


def graph_figure(name):
    return cu(
        "cuDeviceGetGraphMemAttribute", 0, getattr(api.CUgraphMem_attribute, f"CU_GRAPH_MEM_ATTR_{name}")
    )


def scratch_graph(size):
    """An executable that allocates that much and frees it."""
    stream = cu("cuStreamCreate", 1)
    begin_capture(stream)
    cu("cuMemFreeAsync", cu("cuMemAllocAsync", size, stream), stream)
    return cu("cuGraphInstantiate", cu("cuStreamEndCapture", stream), 0)


def add_allocation(graph, size):
    parameters = api.CUDA_MEM_ALLOC_NODE_PARAMS()
    parameters.poolProps = pool_properties()
    parameters.bytesize = size
    cu("cuGraphAddMemAllocNode", graph, None, 0, parameters)
    return int(parameters.dptr)


def add_fill(graph, pointer):
    parameters = api.CUDA_MEMSET_NODE_PARAMS()
    parameters.dst = pointer
    parameters.elementSize = parameters.width = parameters.height = 1
    cu("cuGraphAddMemsetNode", graph, None, 0, parameters, cu("cuCtxGetCurrent"))


def capture_mode(name):
    return getattr(api.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{name}")


def begin_capture(stream, mode="GLOBAL"):
    cu("cuStreamBeginCapture", stream, capture_mode(mode))


def relax():
    cu("cuThreadExchangeStreamCaptureMode", capture_mode("RELAXED"))


def nvml(name, *arguments, card=0):
    """pynvml's answer about a card, with records as dictionaries, or the name of its error."""
    import pynvml

    def as_data(value):
        if isinstance(value, list):
            return [as_data(item) for item in value]
        if isinstance(value, ctypes.Structure):
            return {field[0]: getattr(value, field[0]) for field in value._fields_}
        return getattr(value, "__dict__", value)

    try:
        pynvml.nvmlInit()
        return as_data(
            getattr(pynvml, f"nvmlDevice{name}")(pynvml.nvmlDeviceGetHandleByIndex(card), *arguments)
        )
    except pynvml.NVMLError as error:
        return type(error).__name__.removeprefix("NVMLError_")


def nvml_branch():
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlSystemGetDriverBranch().branch


def nvml_processes():
    return {record["pid"]: record["usedGpuMemory"] for record in nvml("GetComputeRunningProcesses")}


def nvml_memory_v2():
    import pynvml

    return nvml("GetMemoryInfo", pynvml.nvmlMemory_v2)


def limit_cgroup(path, hard_bytes):
    import pynvml

    return nvml("SetMemoryLimits_v1", pynvml.c_nvmlSetMemoryLimits_v1_t(path.encode(), 0, hard_bytes))


mailboxes = []


def listen_for_descriptor(path):
    mailboxes.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    mailboxes[-1].bind(path)
    os.chmod(path, 0o777)


def send_descriptor(path, descriptor):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.connect(path)
        socket.send_fds(link, [b"."], [descriptor])
    os.close(descriptor)


def receive_descriptor():
    with mailboxes.pop() as mailbox:
        return socket.recv_fds(mailbox, 1, 1)[1][0]


def close(descriptor):
    os.close(descriptor)

"""For a puppet: all that NVML says of a card's memory and processes, through every version of each call."""

import ctypes
from ctypes import byref, c_uint, c_ulonglong

import pynvml

INSUFFICIENT_SIZE, NOT_FOUND = 7, 6
_FIELDS = [("pid", c_uint), ("used", c_ulonglong), ("gpu", c_uint), ("compute", c_uint), ("cc", c_ulonglong)]
_FIELD_COUNTS = {"": 2, "_v2": 4, "_v3": 4}

pynvml.nvmlInit()
_library = ctypes.CDLL("libnvidia-ml.so.1")


def _card(index):
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def _listed(kind, version, index):
    record = type("Record", (ctypes.Structure,), {"_fields_": _FIELDS[: _FIELD_COUNTS[version]]})
    function, count = _library[f"nvmlDeviceGet{kind}RunningProcesses{version}"], c_uint(0)
    assert function(_card(index), byref(count), None) == (INSUFFICIENT_SIZE if count.value else 0)
    records = (record * (count.value + 1))()
    assert function(_card(index), byref(count), records) == 0
    assert records[-1].pid == 0, "it wrote past the end"
    return [(found.pid, found.used) for found in records[: count.value]]


def _details(mode, index):
    found = pynvml.nvmlDeviceGetRunningProcessDetailList(_card(index), pynvml.nvmlProcessDetailList_v1, mode)
    return [(process.pid, process.usedGpuMemory) for process in found]


def nvml_memory(index=0):
    """Total, reserved, used and free."""
    v1 = pynvml.nvmlDeviceGetMemoryInfo(_card(index))
    v2 = pynvml.nvmlDeviceGetMemoryInfo(_card(index), pynvml.nvmlMemory_v2)
    assert (v1.total, v1.used, v1.free) == (v2.total, v2.used + v2.reserved, v2.free)
    return v2.total, v2.reserved, v2.used, v2.free


def nvml_processes(index=0):
    """The bytes of each pid."""
    lists = [_listed("Compute", version, index) for version in _FIELD_COUNTS]
    lists += [_details(mode, index) for mode in (0, 3)]
    assert all(found == lists[0] for found in lists), lists
    others = [_listed("Graphics", version, index) for version in _FIELD_COUNTS]
    others += [_listed("MPSCompute", version, index) for version in ("_v2", "_v3")]
    assert not any(others + [_details(mode, index) for mode in (1, 2)])
    assert len(dict(lists[0])) == len(lists[0]), lists[0]
    return dict(lists[0])


def nvml_busy(index=0):
    """The pids that have a sample of their utilization."""
    answers = []
    for function in (pynvml.nvmlDeviceGetProcessUtilization, pynvml.nvmlDeviceGetProcessesUtilizationInfo):
        try:
            answers.append({sample.pid for sample in function(_card(index), 0)})
        except pynvml.NVMLError as error:
            assert error.value == NOT_FOUND
            answers.append(set())
    assert answers[0] == answers[1]
    return answers[0]


def nvml_misuse():
    """The results of asking for processes with too little room, no count, no card and no such mode."""
    function, room = _library.nvmlDeviceGetComputeRunningProcesses_v3, (c_ulonglong * 6)()
    count = c_uint(1)
    short = function(_card(0), byref(count), room), count.value, room[3]
    details = pynvml.c_nvmlProcessDetailList_v1_t(pynvml.nvmlProcessDetailList_v1, 9)
    return (
        short,
        function(_card(0), None, room),
        function(None, byref(c_uint(0)), None),
        _library.nvmlDeviceGetRunningProcessDetailList(_card(0), byref(details)),
    )

"""The ctypes face of card/control.c, through which Python makes, watches and disturbs a machine."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from importlib.resources import files
from pathlib import Path

MAX_GPUS = 16
MAX_PROCESSES = 4096


def library_path(name: str) -> Path:
    """Where the simulator's library of that name is, or would be, installed."""
    return Path(str(files("gpuquota") / "lib" / "sim" / "libcontrol.so")).parent / name


@functools.cache
def library() -> ctypes.CDLL:
    control = ctypes.CDLL(str(library_path("libcontrol.so")), use_errno=True)
    numbers = POINTER(c_int64)
    for name, result, arguments in [
        ("create", c_void_p, [c_char_p, c_int, numbers, c_char_p]),
        ("close", None, [c_void_p]),
        ("set", None, [c_void_p, c_int, c_int64]),
        ("used", c_int64, [c_void_p, c_int]),
        ("peak", c_int64, [c_void_p, c_int]),
        ("reset_peak", None, [c_void_p, c_int]),
        ("processes", c_int, [c_void_p, c_int, c_int, numbers, numbers]),
        ("set_busy", c_int, [c_void_p, c_int, c_int]),
        ("checkpoints", c_int, [c_void_p, c_int, numbers]),
        ("add_fault", c_int, [c_void_p, c_char_p, c_char_p, c_int, c_int, c_int64, c_int64, c_int64, c_int]),
        ("remove_fault", None, [c_void_p, c_int]),
        ("fault_calls", c_int64, [c_void_p, c_int]),
        ("fault_hits", c_int64, [c_void_p, c_int]),
    ]:
        function = getattr(control, f"control_{name}")
        function.restype, function.argtypes = result, arguments
    return control

"""The demo's job: an ordinary CUDA program, which knows nothing of gpuquota. It is run as a script.

It takes the number of bytes that it is given, or all that it can, and marks each block. It prints what
it got as JSON, holds it until stdin ends, and fails if a mark has changed meanwhile.
"""

import contextlib
import json
import sys
from typing import Any

from cuda.bindings import driver as cuda

_BLOCK_BYTES = 256 << 20


def _checked(answer: tuple[Any, ...]) -> Any:
    result, *values = answer
    if result == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    if result != cuda.CUresult.CUDA_SUCCESS:
        sys.exit(f"CUDA failed with {result.name}")
    return values[-1] if values else None


def _take(wanted_bytes: int, marks: dict[int, int]) -> dict[str, int]:
    _checked(cuda.cuInit(0))
    report = {"held_bytes": 0, "total_bytes": _checked(cuda.cuDeviceTotalMem(0))}
    with contextlib.suppress(MemoryError):  # on a full card, even the context is refused
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(0))))
        while report["held_bytes"] < wanted_bytes:
            address = int(_checked(cuda.cuMemAlloc(_BLOCK_BYTES)))
            report["held_bytes"] += _BLOCK_BYTES
            marks[address] = len(marks) + 1
            _checked(cuda.cuMemsetD32(address, marks[address], 1))
    return report


def _mark_at(address: int) -> int:
    data = bytearray(4)
    _checked(cuda.cuMemcpyDtoH(data, address, len(data)))
    return int.from_bytes(data, sys.byteorder)


def main() -> None:
    marks: dict[int, int] = {}
    print(json.dumps(_take(int(sys.argv[1]) if sys.argv[1:] else sys.maxsize, marks)), flush=True)
    sys.stdin.read()
    if any(_mark_at(address) != mark for address, mark in marks.items()):
        sys.exit("a block has lost its contents")


if __name__ == "__main__":
    main()

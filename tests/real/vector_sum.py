"""A Triton kernel. It has a file of its own because Triton reads its source and its module's names."""

import triton
import triton.language as tl


@triton.jit
def add(left, right, total, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + offsets, tl.load(left + offsets) + tl.load(right + offsets))

"""Puts arrays on the GPU with JAX until one is refused, then reads them back. Reports as JSON."""

import functools
import json
import sys

import jax
import numpy
from blocks import numbered_block

block = functools.partial(numbered_block, size_bytes=int(sys.argv[1]))
(device,) = jax.devices()
report = {"platform": device.platform, "pool_bytes": (device.memory_stats() or {}).get("bytes_limit")}

arrays = []
try:
    while True:
        arrays.append(jax.device_put(block(len(arrays))).block_until_ready())
except jax.errors.JaxRuntimeError as error:
    report["refusal"] = str(error)
report["equal"] = [numpy.array_equal(array, block(number)) for number, array in enumerate(arrays)]
print(json.dumps(report), flush=True)
sys.stdin.read()

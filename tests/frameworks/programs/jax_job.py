"""Puts arrays on the GPU with JAX until one is refused, then reads them back. Reports as JSON."""

import json
import sys

import jax
import numpy

block_bytes = int(sys.argv[1])
(device,) = jax.devices()
report = {"platform": device.platform, "pool_bytes": (device.memory_stats() or {}).get("bytes_limit")}


def block(number):
    values = numpy.zeros(block_bytes // 4, numpy.int32)
    values[:1024] = values[-1024:] = numpy.arange(1024) + number
    return values


arrays = []
try:
    while True:
        arrays.append(jax.device_put(block(len(arrays))).block_until_ready())
except jax.errors.JaxRuntimeError as error:
    report["refusal"] = str(error)
report["equal"] = [numpy.array_equal(array, block(number)) for number, array in enumerate(arrays)]
print(json.dumps(report), flush=True)
sys.stdin.read()

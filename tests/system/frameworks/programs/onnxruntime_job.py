"""Puts values on the GPU with ONNX Runtime until one is refused, then reads them back. Reports as JSON."""

import functools
import json
import sys

import numpy
import onnxruntime
from blocks import numbered_block
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

block = functools.partial(numbered_block, size_bytes=int(sys.argv[1]))
report = {}

values = []
try:
    while True:
        values.append(onnxruntime.OrtValue.ortvalue_from_numpy(block(len(values)), "cuda", 0))
except (Fail, RuntimeError) as error:
    report["refusal"] = str(error)
report["devices"] = sorted({value.device_name() for value in values})
report["equal"] = [numpy.array_equal(value.numpy(), block(number)) for number, value in enumerate(values)]
print(json.dumps(report), flush=True)
sys.stdin.read()

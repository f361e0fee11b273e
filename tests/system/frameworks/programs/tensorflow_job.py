"""Puts tensors on the GPU with TensorFlow until one is refused, then reads them back. Reports as JSON."""

import functools
import json
import sys

import numpy
import tensorflow as tf
from blocks import numbered_block

block = functools.partial(numbered_block, size_bytes=int(sys.argv[1]))
report = {}

tensors = []
try:
    while True:
        with tf.device("CPU"):
            on_host = tf.constant(block(len(tensors)))
        with tf.device("GPU"):
            tensors.append(tf.identity(on_host))
except tf.errors.OpError as error:
    report["refusal"] = str(error)
report["devices"] = sorted({tensor.backing_device for tensor in tensors})
report["equal"] = [numpy.array_equal(tensor, block(number)) for number, tensor in enumerate(tensors)]
print(json.dumps(report), flush=True)
sys.stdin.read()

"""Arrays that tell, when read back, whether both of their ends came from the right one."""

import numpy


def numbered_block(number, size_bytes):
    values = numpy.zeros(size_bytes // 4, numpy.float32)
    values[:1024] = values[-1024:] = numpy.arange(1024) + number
    return values

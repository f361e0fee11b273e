"""The program of parking's self-test. Its standard input is its socket to the broker, as for a holder."""

import socket
import sys

import msgspec
from setproctitle import setproctitle

from gpuquota.broker.host.linux import end_with_parent
from gpuquota.broker.parking import selftest
from gpuquota.broker.pools import orders

if __name__ == "__main__":
    setproctitle("gpuquota-parking-test")
    end_with_parent()
    channel = socket.socket(fileno=sys.stdin.fileno())
    if data := orders.receive(channel)[0]:
        order = msgspec.msgpack.decode(data, type=orders.SelfTest)
        verdict = selftest.run(order.gpu, order.slab_bytes)
        orders.send(channel, orders.Answer(data=msgspec.json.encode(verdict)))
        orders.receive(channel)  # the broker ends it, so that an end of its own is always a fault

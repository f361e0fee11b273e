"""The holder's program. Its standard input is its socket to the broker."""

import os
import socket
import sys

from setproctitle import setproctitle

from gpuquota.broker.host.linux import end_with_parent
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.holder import Holder


def _self_test(gpu: str, slab_bytes: int) -> orders.Verdict:
    from gpuquota.broker.pools import selftest  # most holders start on a card that has been tested

    return selftest.run(gpu, slab_bytes)


if __name__ == "__main__":
    setproctitle("gpuquota-holder")  # nvidia-smi would show one more "python"
    end_with_parent()
    Holder(socket.socket(fileno=sys.stdin.fileno()), _self_test).serve()
    os._exit(0)  # freeing a slab that is still imported is undefined; leaving it to the importer is not

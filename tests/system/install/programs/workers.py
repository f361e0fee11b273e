"""Starts a worker by each method. Each takes 1.5 GiB and keeps it. Prints what the driver told them."""

import json
import multiprocessing
import signal

from cuda.bindings import driver


def work(pipe):
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    pipe.send(int(driver.cuMemAlloc(1536 << 20)[0]))
    signal.pause()


if __name__ == "__main__":
    results = {}
    for method in ("fork", "forkserver", "spawn"):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context(method).Process(target=work, args=[theirs], daemon=True).start()
        theirs.close()
        results[method] = ours.recv()
    print(json.dumps(results))

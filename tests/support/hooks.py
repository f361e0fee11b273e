"""A capped puppet that knows the calls of hooks_calls.py, and the checks that go with it."""

from support import GiB, MiB, wait_for_value

LIMIT = 4 * GiB
CONTEXT = 256 * MiB


def equip(puppet):
    puppet.execute("from hooks_calls import *")
    return puppet


def start_job(box, **variables):
    return equip(box.puppet(**{"limit": LIMIT} | variables))


def used(job):
    """What the job is told that it uses."""
    free_bytes, total_bytes = job.mem_info()
    return total_bytes - free_bytes


def held(box, *jobs, index=0):
    """What the card itself counts for these processes."""
    counts = box.machine.process_bytes(index)
    return sum(counts.get(job.pid, 0) for job in jobs)


def wait_for_ledger(box, size, name=None):
    """Waits on status alone, which makes no call in the job."""
    wait_for_value(lambda: box.job_bytes(name), size)


def pass_descriptor(box, sender, descriptor, receiver):
    """Moves a descriptor to another puppet, and returns its number there."""
    address = box.socket_path()
    receiver.offer(address)
    sender.give(address, descriptor)
    sender.close(descriptor)
    return receiver.take()

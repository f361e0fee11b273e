"""Short ways for tests of the rules to make jobs that may be parked."""

from gpuquota.quota import messages as say
from support import GiB


def dozer(world, name, limit="6GiB", size=5 * GiB, park_after="10s", **variables):
    """A job that has taken its memory and has just fallen quiet."""
    process = world.job(limit, size, name=name, park_after=park_after, **variables)
    process.gate.rest()
    return process


def parked(world, name="model", *arguments, **variables):
    process = dozer(world, name, *arguments, **variables)
    assert world.ask(say.Park(process.job_id), "root").job.state == "parked"
    return process


def states(world):
    return {job.name: job.state for job in world.status().jobs}


def why(world, process):
    return "\n".join(world.ask(say.Why(process.job_id), "root").lines)


def deliver_until(world, condition):
    """Leaves every later message on its way."""
    while not condition():
        move, argument = world.moves()[0]
        move(argument)

"""A Ray node that offers its GPU memory as a resource."""

import shlex

from gpuquota.cli.integrations.guide import Choices, Guide, python

_TASK = """\
import gpuquota.ray

@gpuquota.ray.remote(gpu_memory="4GiB")
def embed(texts): ..."""


def guide(choices: Choices) -> Guide:
    offer = f'--resources="$({shlex.quote(python())} -m gpuquota.ray)"'
    steps = Guide()
    steps.say(
        "Install gpuquota on every node. Each has its own broker, and tells Ray how much it can promise:",
        f"ray start --head {offer}\nray start --address=HEAD:6379 {offer}",
    )
    steps.say("Ray places a task or an actor by this size, and gpuquota enforces it:", _TASK)
    steps.say("To see every node:", "gpuquota status --ray")
    return steps

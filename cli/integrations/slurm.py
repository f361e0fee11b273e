"""A task prolog that enforces a job's `shard` or `mps` share."""

import shlex

from gpuquota.cli.integrations.guide import Choices, Guide, python

_PATH = "/etc/slurm/gpuquota-task-prolog"
_PROLOG = """\
#!/bin/sh
# Prints the variables that make a task's share of a GPU its limit. Jobs with no GPU skip it.
[ -n "${{CUDA_VISIBLE_DEVICES-}}${{SLURM_SHARDS_ON_NODE-}}${{CUDA_MPS_ACTIVE_THREAD_PERCENTAGE-}}" ] || exit 0
exec {python} -I -m gpuquota.clients.slurm
"""


def guide(choices: Choices) -> Guide:
    steps = Guide()
    steps.needs_everyone_to_read_the_install()
    steps.say(
        """Makes the share that a job asks for with --gres=shard:N or --gres=mps:N its GPU memory limit. Do
        this as root on each GPU node, after the steps of `gpuquota integrate systemd`."""
    )
    steps.write(_PATH, _PROLOG.format(python=shlex.quote(python())), "755")
    steps.say(
        "Add this to slurm.conf, or call that file from your own TaskProlog. Then `scontrol reconfigure`.",
        f"TaskProlog={_PATH}",
    )
    steps.say("On a node with 8 shards for each card, this job gets a quarter of one:", _TRY)
    return steps


_TRY = "srun --gres=shard:2 python train.py"

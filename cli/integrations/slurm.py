"""A task prolog that enforces a job's `shard` or `mps` share."""

import os
import shlex
import shutil

from gpuquota.cli.integrations.guide import Choices, Guide, one_line, python

_PATH = "/etc/slurm/gpuquota-task-prolog"
_PROLOG = """\
#!/bin/sh
# Prints the variables that make a task's share of a GPU its limit. A task with no GPU skips it,
# unless it was submitted from a job of gpuquota's, which it must leave.
gpu=${{CUDA_VISIBLE_DEVICES-}}${{SLURM_SHARDS_ON_NODE-}}${{CUDA_MPS_ACTIVE_THREAD_PERCENTAGE-}}
[ -n "$gpu${{GPUQUOTA_JOB-}}" ] || exit 0
exec {command}
"""


def guide(choices: Choices) -> Guide:
    steps = Guide()
    steps.needs_everyone_to_read_the_install()
    steps.say(
        """Makes the share that a job asks for with --gres=shard:N or --gres=mps:N its GPU memory limit. Do
        this as root on each GPU node, after the steps of `gpuquota integrate systemd`."""
    )
    command = [python(), "-I", "-m", "gpuquota.clients.slurm"]
    if scontrol := shutil.which("scontrol"):  # a task's PATH is its user's, and may lack it
        command.append(one_line(os.path.abspath(scontrol)))
    else:
        steps.warnings.append("scontrol is not on PATH. Run this where it is, so that the prolog can name it")
    steps.write(_PATH, _PROLOG.format(command=shlex.join(command)), "755")
    steps.say(
        "Add this to slurm.conf, or call that file from your own TaskProlog. Then `scontrol reconfigure`.",
        f"TaskProlog={_PATH}",
    )
    steps.say("On a node with 8 shards for each card, this job gets a quarter of one:", _TRY)
    return steps


_TRY = "srun --gres=shard:2 python train.py"

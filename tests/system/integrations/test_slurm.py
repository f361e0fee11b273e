"""Debian's slurmctld and slurmd on one node, in a network of their own that has only loopback."""

import shutil
import sys
import textwrap

import psutil
import pytest

from gpuquota.clients.environment import AUDIT_MODULE
from support import GiB, greedy, wait_until
from support.box import GPUQUOTA
from support.login import FIRST_SCRIPT

pytestmark = [pytest.mark.frameworks, pytest.mark.machine(gpus=[16 * GiB] * 2)]

CONFIG = """
    ClusterName=lab
    SlurmctldHost=localhost(127.0.0.1)
    AuthType=auth/none
    CredType=cred/none
    SlurmUser=root
    StateSaveLocation=/var/lib/slurm
    SlurmdSpoolDir=/var/lib/slurm
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    SelectType=select/cons_tres
    SelectTypeParameters=CR_Core
    SlurmdParameters=config_overrides
    MpiDefault=none
    TaskProlog=/etc/slurm/gpuquota-task-prolog
    GresTypes=gpu,{kind}
    NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2,{kind}:{count}
    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
    PartitionName=all Nodes=ALL Default=YES
"""

# Slurm resolves no address, not even a literal one, unless there is one besides 127.0.0.1.
DAEMONS = """
    ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost; mkdir /var/lib/slurm
    slurmctld -D & slurmd -D -N localhost & echo started; wait
"""


PROLOG = "etc/slurm/gpuquota-task-prolog"
FIRST_PROLOG = f"""\
#!/bin/sh
[ -n "${{CUDA_VISIBLE_DEVICES-}}${{SLURM_SHARDS_ON_NODE-}}${{CUDA_MPS_ACTIVE_THREAD_PERCENTAGE-}}" ] || exit 0
exec {sys.executable} -I -m gpuquota.clients.slurm
"""

# Makes a context on each card that it sees, and prints their sizes in GiB.
SIZES = r"""
#include <cuda.h>
#include <stdio.h>
int main(void) {
    CUcontext context;
    size_t free_bytes, total_bytes;
    int count;
    if (cuInit(0) || cuDeviceGetCount(&count)) return 1;
    for (int i = 0; i < count; i++) {
        if (cuDevicePrimaryCtxRetain(&context, i) || cuCtxSetCurrent(context)) return 1;
        if (cuMemGetInfo(&free_bytes, &total_bytes)) return 1;
        printf("%zu ", total_bytes >> 30);
    }
}
"""


class Node:
    def __init__(self, box, kind, per_gpu, config="", **variables):
        greedy.need("slurmctld", "slurmd", "srun", "ip")
        self.box, self.root = box, box.own_system()
        box.run("sh", "-ec", box.gpuquota("integrate", "slurm", **variables).stdout)
        etc = self.root / "etc"
        (etc / "slurm/slurm.conf").write_text(textwrap.dedent(CONFIG.format(kind=kind, count=2 * per_gpu)))
        gres = f"Name=gpu File=/dev/null\nName=gpu File=/dev/zero\nName={kind} Count={2 * per_gpu}\n"
        (etc / "slurm/gres.conf").write_text(gres)
        (etc / "gpuquota").mkdir()
        (etc / "gpuquota/config.toml").write_text(f'headroom = "0"\n{config}')
        box.serve_system(self.root)

        # Its pid namespace ends them all.
        node = box.start("unshare", "-npuf", "--kill-child", "--mount-proc", "sh", "-ec", DAEMONS)
        wait_until(lambda: node.stdout_text or node.poll() is not None)
        (first,) = psutil.Process(node.pid).children()
        self.inside = ["nsenter", "--target", first.pid, "--net", "--uts", "--mount"]
        wait_until(lambda: "idle" in box.run(*self.inside, "sinfo", check=False).stdout, node.stderr_text, 60)

    def start(self, user, *command, **variables):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return self.box.start(*self.inside, *become, *command, HOME=self.box.folder / user, **variables)

    def output(self, commands, **variables):
        shell = self.start("user0", "sh", "-c", commands, **variables)
        assert shell.wait() == 0 and "ld.so" not in shell.stderr_text, shell.stderr_text
        return shell.stdout_text.split()


@pytest.mark.parametrize(("kind", "per_gpu"), [("shard", 8), ("mps", 200)])
def test_share_of_a_gpu_becomes_the_jobs_limit(box, kind, per_gpu):
    program = greedy.build(box)
    node = Node(box, kind, per_gpu)

    quarter = node.start("user0", "srun", f"--gres={kind}:{per_gpu // 4}", "--job-name=my $(job)", program)
    greedy.assert_capped(box, quarter, "my $(job)", "user0", 4)
    # The first release's file names no scontrol, and this task's PATH has none.
    (node.root / PROLOG).write_text(FIRST_PROLOG)
    variables = "--export=ALL,GPUQUOTA_LIMIT=15GiB,GPUQUOTA_GPUS=2,PATH=/nowhere"
    half = node.start("user0", "srun", f"--gres={kind}:{per_gpu // 2}", variables, program)
    greedy.assert_capped(box, half, "greedy", "user0", 8)
    plain = node.start("user1", "srun", "env")
    assert plain.wait() == 0 and "LD_AUDIT" not in plain.stdout_text


def test_whole_cards_are_not_bound_by_what_the_job_was_submitted_under(box):
    program, sizes = greedy.build(box), box.compile(SIZES)
    calls, scontrol = box.folder / "calls", box.folder / "bin/scontrol"
    calls.touch()
    calls.chmod(0o666)
    scontrol.parent.mkdir()
    scontrol.write_text(f'#!/bin/sh\necho "$@" >>{calls}\nexec {shutil.which("scontrol")} "$@"\n')
    scontrol.chmod(0o755)
    node = Node(
        box, "shard", 8, '[defaults]\nlimit = "2GiB"\ngpus = 1\n', PATH=f"{scontrol.parent}:/usr/bin:/bin"
    )
    one, both = "srun --gres=gpu:1", "srun --gres=gpu:2"
    assert not [name for name in node.output(f"{one} env") if name.startswith(("LD_AUDIT", "GPUQUOTA_JOB"))]

    box.run("sh", "-ec", box.gpuquota("integrate", "login", "--limit", "3GiB").stdout)
    log_in, run = ". /etc/profile.d/gpuquota.sh;", f"{GPUQUOTA} run --limit 5GiB --scope process --"
    through_python = f"{sys.executable} -c 'import os, sys; os.execvp(sys.argv[1], sys.argv[1:])'"
    expected = {
        f"{log_in} {both} {sizes}": ["16", "16"],
        f"{log_in} GPUQUOTA_GPUS=1 {through_python} {both} {sizes}": ["16", "16"],
        f"{one} bash -lc {sizes}": ["16"],
        f"{run} {one} {sizes}": ["16"],
        f"LD_AUDIT=/elsewhere/{AUDIT_MODULE} {one} sh -c '{sizes}' 2>/dev/null": ["16"],
        # A limit that someone chose for it holds.
        f"{log_in} GPUQUOTA_LIMIT=4GiB {both} {sizes}": ["4", "4"],
        f"{log_in} {one} {run} srun --overlap {sizes}": ["5"],
    }
    assert {commands: node.output(commands) for commands in expected} == expected
    assert calls.read_text() == ""

    # A share's job submits three: with a card, with a larger share, and with no GPU, which submits one with
    # a card. Each is a job of its own.
    submit, out = "env -u SLURM_JOB_ID sbatch --quiet --wait", box.folder / "user0/out"
    (box.folder / "last.sh").write_text(f"#!/bin/sh\n{sizes}\n")
    (box.folder / "middle.sh").write_text(
        f"#!/bin/sh\necho token=$GPUQUOTA_JOB\n{submit} --gres=gpu:1 -o {out}2 {box.folder}/last.sh\n"
    )
    direct = f"{submit} --gres=gpu:1 -o {out}3 {box.folder}/last.sh &"
    direct += f' {submit} --gres=shard:4 -o {out}4 --wrap "{sizes}; srun {sizes}" &'
    first = f"{sizes}; {direct} {submit} --gres=none -o {out}1 {box.folder}/middle.sh; wait; cat {out}[1-4]"
    assert node.output(f"srun --gres=shard:2 sh -c '{first}'") == ["4", "token=", "16", "16", "8", "8"]
    assert "job" in calls.read_text()

    # With the first release's prolog and login script. The tasks share the card, and none waits for another.
    (node.root / PROLOG).write_text(FIRST_PROLOG)
    (node.root / "etc/profile.d/gpuquota.sh").write_text(FIRST_SCRIPT)
    tasks = node.start("user0", "sh", "-c", f"{log_in} {one} --ntasks=2 {program}")
    wait_until(lambda: tasks.stdout_text.count("past") == 2 or tasks.poll() is not None, timeout_seconds=60)
    assert tasks.stdout_text.count(f"total {16 * GiB},") == 2, tasks.stderr_text
    assert len(box.job("greedy")["pids"]) == 2

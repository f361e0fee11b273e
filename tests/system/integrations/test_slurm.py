"""Debian's slurmctld and slurmd on one node, in a network of their own that has only loopback."""

import textwrap

import psutil
import pytest

from support import GiB, greedy, wait_until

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
    PartitionName=all Nodes=ALL Default=YES
"""

# Slurm resolves no address, not even a literal one, unless there is one besides 127.0.0.1.
DAEMONS = """
    ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost; mkdir /var/lib/slurm
    slurmctld -D & slurmd -D -N localhost & echo started; wait
"""


@pytest.mark.parametrize(("kind", "per_gpu"), [("shard", 8), ("mps", 200)])
def test_share_of_a_gpu_becomes_the_jobs_limit(box, kind, per_gpu):
    greedy.need("slurmctld", "slurmd", "srun", "ip")
    program = greedy.build(box)
    root = box.own_system()
    box.run("sh", "-ec", box.gpuquota("integrate", "slurm").stdout)
    (root / "etc/slurm/slurm.conf").write_text(textwrap.dedent(CONFIG.format(kind=kind, count=2 * per_gpu)))
    gres = f"Name=gpu File=/dev/null\nName=gpu File=/dev/zero\nName={kind} Count={2 * per_gpu}\n"
    (root / "etc/slurm/gres.conf").write_text(gres)
    (root / "etc/gpuquota").mkdir()
    (root / "etc/gpuquota/config.toml").write_text('headroom = "0"\n')
    box.serve_system(root)

    # Its pid namespace ends them all.
    node = box.start("unshare", "-npuf", "--kill-child", "--mount-proc", "sh", "-ec", DAEMONS)
    wait_until(lambda: node.stdout_text or node.poll() is not None)
    (first,) = psutil.Process(node.pid).children()
    inside = ["nsenter", "--target", first.pid, "--net", "--uts", "--mount"]
    wait_until(lambda: "idle" in box.run(*inside, "sinfo", check=False).stdout, node.stderr_text, 60)

    def srun(user, *arguments):
        return box.start(
            *inside, "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "srun", *arguments
        )

    quarter = srun("user0", f"--gres={kind}:{per_gpu // 4}", "--job-name=my $(job)", program)
    greedy.assert_capped(box, quarter, "my $(job)", "user0", 4)
    half = srun("user0", f"--gres={kind}:{per_gpu // 2}", "--export=ALL,GPUQUOTA_LIMIT=15GiB", program)
    greedy.assert_capped(box, half, "greedy", "user0", 8)
    plain = srun("user1", "env")
    assert plain.wait() == 0 and "LD_AUDIT" not in plain.stdout_text

"""nvitop and NVIDIA's own nvidia-smi, at a login shell and inside a job."""

import re

import pytest

from support import GiB, MiB
from support.login import SCRIPTS, log_in
from system.frameworks import installed

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]


def nvitop(box, variables):
    """Used and total in MiB, and each pid's part."""
    command = (installed.python("nvitop"), "-m", "nvitop", "--once", "--ascii")
    screen = box.run(*command, **variables).stdout
    sizes = r"([\d.]+)([MG])iB"

    def mib(number, unit):
        return round(float(number) * (1024 if unit == "G" else 1))

    memory = re.search(rf"{sizes} / {sizes}", screen).groups()
    rows = re.findall(rf"^\| +0 +(\d+) C +\S+ +{sizes}", screen, re.MULTILINE)
    return mib(*memory[:2]), mib(*memory[2:]), {int(pid): mib(*size) for pid, *size in rows}


def nvidia_smi(box, variables):
    """Used and total in MiB. Its processes come through a private call, which the simulator lacks."""
    program = installed.prefix("nvidia-smi") / "usr/lib/nvidia/current/nvidia-smi"
    table = re.search(r"(\d+)MiB / +(\d+)MiB", box.run(program, **variables).stdout).groups()
    query = ("--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits")
    assert box.run(program, *query, **variables).stdout == ", ".join(table) + "\n"
    return tuple(map(int, table))


@pytest.mark.parametrize("script", SCRIPTS)
def test_monitors_at_a_login_shell_show_the_card(box, script):
    login = log_in(box, script)
    job = box.puppet(limit="15GiB", allocator="direct")
    job.alloc(14 * GiB - 256 * MiB)
    assert nvitop(box, login) == (14336, 16384, {job.pid: 14336})
    assert nvidia_smi(box, login) == (14336, 16384)


def test_monitors_in_a_job_show_the_job(box, allocator):
    box.puppet().alloc(GiB)
    job = box.puppet(limit="4GiB", allocator=allocator)
    job.alloc(GiB)
    inherited = job.evaluate("{name: os.environ[name] for name in os.environ if name.isupper()}")
    assert nvitop(box, inherited) == (1280, 4096, {job.pid: 1280})
    assert nvidia_smi(box, inherited) == (1280, 4096)

"""A login script caps every program, but only one that uses a GPU is shown a share."""

import json
import sys
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, GiB, MiB
from support.box import GPUQUOTA
from support.login import FIRST_SCRIPT, SCRIPTS, log_in, variables_after, watching

pytestmark = pytest.mark.simulated

CARD = (16 * GiB, 0, 2 * GiB, 14 * GiB)
GPUSTAT = [sys.executable, "-m", "gpustat", "--json"]
TOTAL = """
import ctypes
nvml, card, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
assert not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card)))
assert not nvml.nvmlDeviceGetMemoryInfo(card, memory)
print(memory[0] >> 30)
"""
WITH_HOOK, WITHOUT_HOOK = [sys.executable, "-c", TOTAL], [sys.executable, "-Sc", TOTAL]


def total_gib(box, *command, **variables):
    done = box.run(*command, **variables)
    assert not done.stderr
    return int(done.stdout)


def gpustat(box, *prefix, **variables):
    (card,) = json.loads(box.run(*prefix, *GPUSTAT, **variables).stdout)["gpus"]
    processes = {process["pid"]: process["gpu_memory_usage"] for process in card["processes"]}
    return card["memory.total"], card["memory.used"], processes


@pytest.mark.parametrize("script", SCRIPTS)
def test_process_sees_the_card_until_it_uses_a_gpu(box, script):
    login = log_in(box, script)
    other = box.puppet()
    other.alloc(1792 * MiB)
    program = watching(box.puppet(context=False, **login))
    assert (program.nvml_memory(), program.nvml_processes()) == (CARD, {other.pid: 2 * GiB})
    assert total_gib(box, *WITHOUT_HOOK, **login) == 16
    assert not Path(box.env()["GPUQUOTA_DIR"], "shim.sock").exists()

    program.must("cuInit", 0)
    assert program.nvml_memory() == CARD
    assert program.get("cuDeviceTotalMem_v2", 0) == 8 * GiB
    assert program.nvml_memory() == (8 * GiB, 0, 0, 8 * GiB)
    program.open_context()
    assert program.nvml_processes() == {program.pid: 256 * MiB}
    assert program.try_alloc(8 * GiB)[0] == OUT_OF_MEMORY
    assert program.child("fork", context=False).nvml_memory()[0] == 16 * GiB
    assert watching(program.child(context=False)).nvml_memory()[0] == 16 * GiB


@pytest.mark.parametrize("script", ["config", "flag", "first release's flag"])
def test_limit_that_someone_chose_is_shown_from_the_start(box, script):
    login = log_in(box, script)
    for command in (WITH_HOOK, WITHOUT_HOOK):
        assert total_gib(box, *command, **login | {"GPUQUOTA_LIMIT": "2GiB"}) == 2
    assert total_gib(box, GPUQUOTA, "run", "--limit", "8GiB", "--", *WITH_HOOK, **login) == 8
    assert (
        total_gib(box, sys.executable, "-c", f"import gpuquota; gpuquota.limit('8GiB'){TOTAL}", **login) == 8
    )
    launcher = "import os, sys; os.environ['GPUQUOTA_LIMIT'] = '3GiB'; os.execv(sys.argv[1], sys.argv[1:])"
    assert total_gib(box, sys.executable, "-c", launcher, *WITHOUT_HOOK, **login) == 3


def test_limit_from_before_the_login_is_the_users_own(box):
    home = log_in(box, "flag")["HOME"]
    again = variables_after(box, ". ~/.profile; . ~/.profile", HOME=home)
    assert total_gib(box, *WITHOUT_HOOK, **again) == 16
    chosen = variables_after(box, ". ~/.profile", HOME=home, limit="2GiB")
    assert total_gib(box, *WITHOUT_HOOK, **chosen) == 2


def test_todays_script_after_the_first_releases_changes_nothing(box):
    first = log_in(box, "first release's flag")
    (box.folder / "today.sh").write_text(box.gpuquota("integrate", "login", "--file", "gpuquota.sh").stdout)
    both = variables_after(box, ". ./today.sh", **first)
    assert [total_gib(box, *command, **both) for command in (WITH_HOOK, WITHOUT_HOOK)] == [16, 16]


@pytest.mark.parametrize("script", ["config", "first release's flag"])
@pytest.mark.slow
def test_gpustat_shows_every_user_and_root_the_card(box, script):
    root = box.own_system()
    box.run("sh", "-ec", box.gpuquota("integrate", "login").stdout)
    if script.startswith("first"):
        (root / "etc/profile.d/gpuquota.sh").write_text(FIRST_SCRIPT)
    box.serve_system(root)
    job = box.puppet(limit="15GiB", allocator="direct", user="user1")
    job.alloc(14 * GiB - 256 * MiB)
    for user in ("root", "user0"):
        shell = ("bash", "-lc", '[ -n "$LD_AUDIT" ] && exec "$@"', "bash")
        assert gpustat(box, *shell, user=user) == (16384, 14336, {job.pid: 14336})


def test_gpustat_in_a_job_shows_the_job(box, allocator):
    box.puppet().alloc(GiB)
    job = box.puppet(limit="4GiB", allocator=allocator)
    job.alloc(GiB)
    inherited = job.evaluate("{name: os.environ[name] for name in os.environ if name.isupper()}")
    assert gpustat(box, **inherited) == (4096, 1280, {job.pid: 1280})

"""A job's options, from where users give them to the broker."""

import shutil
import subprocess
import sys

import pytest

from gpuquota.clients.environment import library_path
from support import ROOT, GiB, wait_until

pytestmark = pytest.mark.simulated

USAGE = """
import ctypes, gpuquota
before = gpuquota.usage()
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
print(*((now.limit_bytes >> 20, now.request_bytes >> 20) for now in (before, gpuquota.usage())))
"""


@pytest.mark.parametrize("sizes", [("50%", "25%"), ("8GiB", "4GiB")])
@pytest.mark.parametrize("way", [[], ["gpuquota", "run", "--"]], ids=["hook", "run"])
def test_child_with_its_own_limit_keeps_only_a_request_that_fits_it(box, sizes, way):
    for limit, expected in (("1GiB", "(1024, 1024)"), ("6GiB", "(6144, 4096)")):
        child = ["env", f"GPUQUOTA_LIMIT={limit}", *way, sys.executable, "-c", USAGE]
        done = box.gpuquota("run", "--limit", sizes[0], "--request", sizes[1], "--", *child)
        assert done.stdout == f"{expected} {expected}\n"


def test_child_with_no_hook_and_its_own_limit_runs_under_a_percentage(box):
    parent = box.puppet(run=["--limit", "50%", "--request", "25%"], context=False)
    assert parent.child("fork", limit="1GiB").mem_info()[1] == GiB


def test_limit_takes_values_as_reserve_does_and_refuses_a_bad_one_at_once(box):
    source = """
        import gpuquota, os
        before = dict(os.environ)
        for bad in ({"allocator": "x"}, {"scope": "x"}, {"spill": "x"}, {"wait": "x"}, {"name": 1}):
            try:
                gpuquota.limit("1GiB", **bad)
            except gpuquota.InvalidValue as error:
                print(error)
        assert before == os.environ
        gpuquota.limit("1GiB", wait=30)
        print(os.environ["GPUQUOTA_WAIT"])
    """
    lines = box.python(source).stdout.splitlines()
    assert len(lines) == 6 and '"x" is not an allocator' in lines[0] and lines[-1] == "30000ms"


def test_wait_in_seconds_bounds_the_wait(box):
    box.puppet(limit="16GiB")
    job = box.puppet(context=False)
    job.execute("import gpuquota; gpuquota.limit('1GiB', wait=0.5)")
    assert job.try_open() != 0 and "within 0.5s" in job.stderr


@pytest.mark.machine(gpus=[16 * GiB] * 2)
@pytest.mark.parametrize(("device", "reserved"), [("01", [0, 2 * GiB]), ("GPU-", [0, 0])])
def test_check_and_broker_agree_on_a_reservations_card(box, device, reserved):
    box.configure(f'[reservations.chat]\nuser = "root"\ndevice = "{device}"\nrequest = "2GiB"')
    checked, broker = box.gpuquota("serve", "--check").stderr, box.serve()
    assert [gpu["reserved_bytes"] for gpu in box.status()["gpus"]] == reserved
    wait_until(lambda: "serving" in broker.stderr_text)
    for text in (checked, broker.stderr_text):
        assert ("no GPU" in text) == ("(2 UUIDs start like that)" in text) == (not any(reserved))


# So many that a HELLO has no room for them all at their longest.
ROWS = """
    time_limit = Option(values.parse_seconds, None, USUAL | {DEFAULTS, USERS},
        "TIME", "stop the job after this long", values.spell_seconds)
""" + "".join(f"    more_{n} = Option(str, None, USUAL)\n" for n in range(40))
HELLO = """
#include <stdio.h>
#include "link/settings.h"
int main(int count, char **words, char **environment) {
    static struct hello hello;
    hello_start(&hello, environment);
    fwrite(hello.text, 1, hello.length, stdout);
}
"""


@pytest.mark.slow
def test_one_new_row_gives_an_option_everywhere(box):
    copy = box.folder / "checkout"
    for name in ("src", "quota", "broker", "clients", "cli", "simulator", "cmake"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "src/gpuquota/lib").symlink_to(library_path(""))
    table = copy / "quota/options.py"
    table.write_text(table.read_text().replace("    # fmt: on\n", ROWS))
    box.configure('[defaults]\ntime_limit = "3h"')

    def python(source):
        paths = [str(copy / "src"), *(path for path in sys.path if path.endswith("-packages"))]
        return sys.executable, "-S", "-c", f"import sys; sys.path[:0] = {paths}\n{source}"

    command = python("from gpuquota.cli.main import main; main()")
    spy = "import gpuquota.quota.rules.jobs.lifecycle as jobs; enter = jobs.enter\n"
    spy += "def tell(job): print(job.name, job.options.time_limit, flush=True)\n"
    spy += "jobs.enter = lambda ledger, job, *rest: tell(job) or enter(ledger, job, *rest)\n"
    serve = python(f"{spy}from gpuquota.cli.main import main; main(['serve'])")
    broker = box.start(*serve)
    wait_until(lambda: "serving" in broker.stderr_text)

    assert "stop the job after this long" in box.run(*command, "run", "--help").stdout
    run = (*command, "run", "--limit", "1GiB", "--name")
    show = ("--", "sh", "-c", "echo $GPUQUOTA_TIME_LIMIT")
    assert box.run(*run, "flag", "--time-limit", "1m", *show).stdout == "60000ms\n"
    box.run(*run, "variable", *show, time_limit="2m")
    box.run(*run, "config", *show)
    assert "GPUQUOTA_TIME_LIMIT: " in box.run(*run, "bad", *show, time_limit="2", check=False).stderr
    keep = "import gpuquota; job = gpuquota.Client().reserve('1GiB', name='keyword', time_limit=4)\n"
    keep += "print(flush=True); input()"
    holder = box.start(*python(keep), options={"stdin": subprocess.PIPE})
    wait_until(lambda: holder.stdout_text)
    assert broker.stdout_text == "flag 60.0\nvariable 120.0\nconfig 10800.0\nkeyword 4.0\n"
    broker.kill()
    broker.wait()
    successor = box.start(*serve)
    wait_until(lambda: successor.stdout_text == "keyword 4.0\n", "the store has it")

    box.run(sys.executable, "-IS", copy / "cmake/wire_header.py", copy / "quota/wire.py", "wire.h")
    (box.folder / "hello.c").write_text(HELLO)
    shim = copy / "clients/shim"
    box.run("cc", "-D_GNU_SOURCE", "-I.", f"-I{shim}", "hello.c", shim / "link/settings.c", "-o", "hello")
    short, long = ({f"more_{n}": "x" * size for n in range(40)} for size in (1, 500))
    sent = box.run("./hello", time_limit="5s", job="token", **short).stdout.split("\0")
    assert {"time_limit=5s", "more_39=x", "job=token"} <= set(sent) and "too_long=1" not in sent
    assert box.run("./hello", **long).stdout.endswith("\0too_long=1\0")


def test_blank_flag_of_a_script_means_none_whatever_the_variable_says(box):
    show = ("--", "sh", "-c", "echo $GPUQUOTA_ALLOCATOR/$GPUQUOTA_SPILL")
    flags = ("--limit", "1GiB", "--allocator", "", "--spill", "")
    assert box.gpuquota("run", *flags, *show, allocator="pool", spill="host:1GiB").stdout == "/\n"


def test_request_that_was_typed_is_refused_above_the_limit_even_if_a_parent_had_the_same(box):
    typed = ("gpuquota", "run", "--limit", "1GiB", "--request", "25%", "--", "true")
    child = ("env", "GPUQUOTA_LIMIT=1GiB", "gpuquota", "run", "--", *typed)
    done = box.gpuquota("run", "--limit", "50%", "--request", "25%", "--", *child, check=False)
    assert done.returncode == 125 and "above the limit" in done.stderr


CONSENT = "import os; print([os.environ.get(f'GPUQUOTA_{key}') for key in ('PARK_AFTER', 'JOB_PARKS')])"


def test_job_apart_from_its_parent_does_not_inherit_consent_to_be_parked(box):
    show = f'{sys.executable} -c "{CONSENT}"'
    limited = f'{sys.executable} -c "import gpuquota; gpuquota.limit(2**30); {CONSENT}"'
    children = [show, f"GPUQUOTA_LIMIT=1GiB {show}", f"gpuquota run --limit 1GiB -- {show}", limited]
    children += [f"GPUQUOTA_PARK_AFTER=5s gpuquota run --limit 1GiB -- {show}"]
    done = box.gpuquota("run", "--limit", "2GiB", "--park-after", "1s", "--", "sh", "-ec", ";".join(children))
    assert done.stdout.splitlines() == ["['1000ms', '1']", *["[None, None]"] * 3, "['5000ms', '1']"]


def test_limit_says_when_it_is_too_late_to_agree_to_parking(box):
    source = f"import gpuquota; gpuquota.limit('2GiB', park_after=1); gpuquota.limit('1GiB'); {CONSENT}"
    assert box.python(source).stdout == "['1000ms', None]\n"
    assert "too late for park_after" in box.python(source, limit="1GiB", check=False).stderr

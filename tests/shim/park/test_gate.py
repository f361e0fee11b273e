"""Every way to the driver leads through the gate in a job that may be parked, and in no other."""

import subprocess
from pathlib import Path

import pytest

from support import ROOT, wait_until
from support.loading import WAYS_IN, command_for, flags_for

pytestmark = pytest.mark.simulated

PROGRAMS = Path(__file__).with_name("programs")
WAYS = ["link", "address", "dlsym", "v1", "v2"]


def start(box, way, *arguments, flags=(), **variables):
    program = box.compile(PROGRAMS / "parker.c", *flags_for(way), *flags)
    options = {"stdin": subprocess.PIPE, "bufsize": 0}
    job = box.start(
        *command_for(way, program), *arguments, options=options, limit="4GiB", name="parker", **variables
    )
    box.on_close(job.stdin.close)
    wait_until(lambda: job.stdout_text or job.poll() is not None)
    assert job.poll() is None, job.stderr_text
    return job


@pytest.mark.parametrize(
    ("way", "flags"),
    [
        ("audit", ["-Wl,-z,now,-z,relro", "-fno-plt"]),
        pytest.param("audit", ["-Wl,-z,lazy"], marks=pytest.mark.slow),
        pytest.param("hook", [], marks=pytest.mark.slow),
    ],
    ids=["bound at the start", "bound lazily", "hook"],
)
def test_c_program_is_woken_by_each_way_and_finds_its_bytes_and_pointers(box, lot, way, flags):
    job = start(box, way, flags=flags, park_after="1h")
    assert job.stdout_text == "shim shim shim shim\n"
    for number, name in enumerate(WAYS):
        lot.park(job.pid)
        assert job.pid not in box.machine.process_bytes()
        job.stdin.write(str(number).encode())
        wait_until(lambda name=name: f"{name}: as it was left\n" in job.stdout_text, name)
    assert box.machine.checkpoint_counts(job.pid).restores == len(WAYS)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_IN)
def test_job_that_has_not_agreed_holds_the_drivers_own_pointers(box, way):
    box.configure('[idle]\nafter = "1h"\n# action = "park"')
    assert start(box, way, park_after=" ").stdout_text == "driver driver driver driver\n"


@pytest.mark.slow
def test_idle_policy_covers_the_job_that_starts_the_broker_and_those_after_it(box, lot):
    box.configure('[idle]\nafter = "1h"\naction = "park"')
    lot.park(start(box, "audit").pid)
    assert start(box, "audit", GPUQUOTA_CONFIG="/nowhere").stdout_text == "shim shim shim shim\n"


@pytest.mark.slow
@pytest.mark.parametrize("reads", [False, True], ids=["tidies", "reads"])
def test_exit_handler_wakes_the_job_only_for_a_result(box, lot, reads):
    job = start(box, "audit", *["reads"] * reads, park_after="1h")
    lot.park(job.pid)
    job.stdin.close()
    assert job.wait(30) == 0, job.stderr_text
    assert ("link: as it was left" in job.stdout_text) == reads
    assert box.machine.checkpoint_counts(job.pid).restores == reads


@pytest.mark.parametrize(
    ("build", "emulator"),
    [
        (["cc"], []),
        pytest.param(
            ["aarch64-linux-gnu-gcc", "-static", "-mbranch-protection=standard"],
            ["qemu-aarch64"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["native", "aarch64"],
)
def test_stubs_keep_every_argument(tmp_path, build, emulator):
    shim, program = ROOT / "clients/shim", tmp_path / "arguments"
    sources = [PROGRAMS / "arguments.c", shim / "park/stubs.c"]
    subprocess.run([*build, "-Wall", "-Wextra", "-Werror", "-I", shim, *sources, "-o", program], check=True)
    printed = " ".join(map(str, range(1, 20)))
    assert subprocess.check_output([*emulator, program], text=True).splitlines() == [
        *(printed, "gave 7"),
        *(f"stub 2047 has 1 first, and on the stack 1; {printed}", "gave 7"),
        *("unwinds", "gave 46"),
    ]

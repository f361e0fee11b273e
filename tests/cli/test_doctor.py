"""`gpuquota doctor` on sound and broken machines."""

import json
import shutil
import sys
import venv
from pathlib import Path

import psutil
import pytest

import gpuquota
from support import GiB, mps, tested, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.loading import AUDIT, LIB, PROGRAMS, build

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def parking_has_passed(box, request):
    """Its self-test takes a second, which only the tests that are about it spend."""
    if not any(word in request.node.name for word in ("sound_machine", "park")):
        tested.pass_parking(box)


def doctor(box, **variables):
    done = box.gpuquota("doctor", "--json", check=False, **variables)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"]) and not done.stderr
    assert all(check["cure"] for check in report["checks"] if check["status"] in ("failed", "warning"))
    return report, {c["check"]: c["status"] for c in report["checks"] if c["check"] != "device files"}


def test_sound_machine_passes_by_a_real_denial(box):
    box.is_tested = False
    box.serve()
    events = box.start(GPUQUOTA, "events", "--json")
    wait_until(lambda: events.stderr_text, "it has subscribed")
    report, found = doctor(box, limit="2MiB", job="secret")
    checks = [
        "driver",
        "NVML",
        "MIG",
        "MPS",
        "WSL",
        "permissions",
        "broker",
        "shim",
        "limit",
        "pool self-test",
        "parking",
    ]
    assert found == dict.fromkeys(checks, "ok")
    assert "secret" not in json.dumps(report) and report["gpus"][0]["total_bytes"] == 16 * GiB

    def names(kind):
        seen = map(json.loads, events.stdout_text.splitlines())
        return [event["name"] for event in seen if event["kind"] == kind]

    wait_for_value(lambda: (names("denied"), names("ended")), (["doctor"] * 3,) * 2)
    assert json.loads(box.gpuquota("history", "--json").stdout)["jobs"] == []


@pytest.mark.machine(switches={"driver": "none", "nvml": False})
def test_no_driver_fails_and_the_rest_is_not_claimed(box):
    _, found = doctor(box)
    assert (found["driver"], found["NVML"], found["limit"]) == ("failed", "failed", "skipped")
    assert "Cure: Install NVIDIA's driver" in box.gpuquota("doctor", check=False).stdout


@pytest.mark.slow
@pytest.mark.machine(switches={"pool_ipc": "refused", "mig": "gpu0"}, gpus=[16 * GiB] * 2)
def test_mig_mps_wsl_and_a_failed_self_test_are_named(box):
    mps.control_socket(box)
    _, found = doctor(box, WSL_DISTRO_NAME="Debian", CUDA_MPS_PIPE_DIRECTORY=box.folder)
    assert [found[check] for check in ("MPS", "WSL", "pool self-test")] == ["warning"] * 3
    assert (found["MIG"], found["limit"]) == ("warning", "ok")


def test_absent_broker_and_closed_folder_each_fail(box):
    assert doctor(box, dir=box.folder / "absent")[1]["broker"] == "failed"
    box.share()
    box.serve("--group", "students")
    assert doctor(box, user="user0")[1]["permissions"] == "failed"


@pytest.mark.slow
def test_limit_that_is_not_in_force_fails(box):
    (box.folder / "sitecustomize.py").write_text(
        "import ctypes, os\n"
        "if os.environ.get('GPUQUOTA_NAME') == 'doctor':\n"
        "    class Leaky(ctypes.CDLL):\n"
        "        cuMemAlloc_v2 = staticmethod(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0))\n"
        "    ctypes.CDLL = Leaky\n"
    )
    assert doctor(box, PYTHONPATH=box.folder)[1]["limit"] == "failed"


def test_report_is_not_lost_to_a_package_with_broken_metadata(box):
    (box.folder / "leftover-1.0.dist-info").mkdir()
    report = json.loads(box.gpuquota("doctor", "--json", PYTHONPATH=box.folder).stdout)
    assert report["ok"] and report["packages"]["msgspec"]


@pytest.mark.slow
def test_allocator_that_only_the_resolver_gives_is_the_one_that_is_tried(box):
    """The hooks are all in place, and the probe's resolver alone leads round them."""
    (box.folder / "sitecustomize.py").write_text(
        "import ctypes, os\n"
        "if os.environ.get('GPUQUOTA_NAME') == 'doctor':\n"
        "    kind, allocate = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CDLL('libcuda.so.1').cuMemAlloc_v2\n"
        "    hook, leak = ctypes.cast(allocate, ctypes.c_void_p).value, kind(lambda: 0)\n"
        "    ctypes.CFUNCTYPE = lambda _: lambda address: leak if address == hook else kind(address)\n"
    )
    report, found = doctor(box, PYTHONPATH=box.folder)
    assert found["limit"] == "failed" and "was given memory past its limit" in json.dumps(report)


@pytest.mark.slow
def test_cause_that_the_shim_gives_at_init_is_shown(box):
    other = build(box.folder / "other.so", PROGRAMS / "own_dlsym.c", "-shared", "-fPIC", "-ldl")
    report, found = doctor(box, LD_PRELOAD=other, SWAPPED="cuGetProcAddress_v2")
    assert (found["driver"], found["shim"], found["limit"]) == ("ok", "failed", "failed")
    assert f"cuMemAlloc that is in {other}" in json.dumps(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "switches", [{"loader": "at_init", "loader_resolver": "inner"}, {"driver": "cuda11"}]
)
def test_limit_is_proved_behind_a_loader_and_with_no_resolver(box, switches):
    for name, value in switches.items():
        box.machine.set(name, value)
    report, found = doctor(box)
    assert report["ok"] and (found["shim"], found["limit"]) == ("ok", "ok")


def project(box):
    """The folder for PATH of an environment that lacks gpuquota, as a project's does after a tool install."""
    venv.create(box.folder / "project", symlinks=True)
    return box.folder / "project/bin"


def about_python(box, **variables):
    (check,) = (check for check in doctor(box, **variables)[0]["checks"] if check["check"] == "python")
    return check["status"], check["detail"]


def test_python_on_path_that_has_no_hook_is_named_with_the_cure(box):
    folder = project(box)
    done = box.gpuquota("doctor", PATH=folder)
    said = " ".join(done.stdout.split())
    assert f"GPUQUOTA_LIMIT does nothing in {folder}/python," in said
    assert "gpuquota run --limit" in said and "install gpuquota in that environment" in said
    assert "No check failed" not in said and "GPUQUOTA_LIMIT" in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_python_with_no_hook_fails_if_the_variable_is_set_unless_the_audit_module_is_too(box):
    folder = project(box)
    for name in ("python", "python3"):
        (folder / name).unlink()
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    status, detail = about_python(box, PATH=folder, limit="4GiB")
    assert status == "failed" and f"does nothing in {folder}/python3," in detail
    assert about_python(box, PATH=folder, limit="4GiB", LD_AUDIT=AUDIT)[0] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "status"), [(gpuquota.__version__, "ok"), ("0.0.1", "warning")])
def test_python_on_path_with_a_gpuquota_of_its_own_crosses_a_limit(box, version, status):
    folder = project(box)
    site = next(folder.parent.glob("lib/python*/site-packages"))
    shutil.copytree(Path(gpuquota.__file__).parent, site / "gpuquota", ignore=shutil.ignore_patterns("lib"))
    shutil.copytree(LIB, site / "gpuquota/lib")
    shutil.copy(site / "gpuquota/clients/gpuquota.pth", site)
    with open(site / "gpuquota/__init__.py", "a") as package:
        print(f"__version__ = {version!r}", file=package)
    found, detail = about_python(box, PATH=folder)
    assert found == status and "was refused past its limit" in detail
    assert ("has gpuquota 0.0.1" in detail) == (status == "warning")


@pytest.mark.machine(switches={"driver": "none", "nvml": False})
@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (None, "skipped", "no python or python3"),
        ("#!/bin/sh\necho 'pyenv: no such version' >&2; exit 127", "warning", "pyenv: no such version"),
        pytest.param("#!/missing/python", "warning", "cannot be started", marks=pytest.mark.slow),
        pytest.param(
            "#!/bin/sh\necho hello", "warning", "does not answer as a Python", marks=pytest.mark.slow
        ),
    ],
)
def test_python_on_path_that_is_missing_or_broken(box, script, status, words):
    if script:
        (box.folder / "python").write_text(script)
        (box.folder / "python").chmod(0o755)
    found, detail = about_python(box, PATH=box.folder)
    assert found == status and words in detail


@pytest.mark.slow
@pytest.mark.machine(switches={"driver": "none", "nvml": False})
def test_python_on_path_that_hangs_is_ended_with_its_children(box):
    (box.folder / "python").write_text(f"#!/bin/sh\n{shutil.which('sleep')} 170 & echo $! > child; wait")
    (box.folder / "python").chmod(0o755)
    status, detail = about_python(box, PATH=box.folder)
    assert status == "warning" and "has not answered" in detail
    pid = int((box.folder / "child").read_text())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.mark.slow
@pytest.mark.machine(switches={"driver": "no_checkpoint"})
def test_driver_that_cannot_park_is_a_note_unless_a_job_asks_for_parking(box):
    report, found = doctor(box)
    assert report["ok"] and found["parking"] == "skipped" and report["gpus"][0]["parking"] == "untested"
    box.puppet(limit="1GiB", park_after="1h")
    report, found = doctor(box)
    assert report["ok"] and found["parking"] == "warning"

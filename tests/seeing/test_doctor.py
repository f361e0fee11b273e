"""`gpuquota doctor` on sound and broken machines."""

import json

import pytest

from harness import GiB

pytestmark = pytest.mark.simulated


def doctor(box, **variables):
    done = box.gpuquota("doctor", "--json", check=False, **variables)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"]) and not done.stderr
    assert all(check["cure"] for check in report["checks"] if check["status"] in ("failed", "warning"))
    return report, {c["check"]: c["status"] for c in report["checks"] if c["check"] != "device files"}


def test_sound_machine_passes_by_a_real_denial(box):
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
    ]
    assert found == dict.fromkeys(checks, "ok")
    assert "secret" not in json.dumps(report) and report["gpus"][0]["total_bytes"] == 16 * GiB
    ended = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert [(job["name"], job["denials"]) for job in ended] == [("doctor", 1)] * 2


@pytest.mark.machine(switches={"driver": "none", "nvml": False})
def test_no_driver_fails_and_the_rest_is_not_claimed(box):
    _, found = doctor(box)
    assert (found["driver"], found["NVML"], found["limit"]) == ("failed", "failed", "skipped")
    assert "Cure: Install NVIDIA's driver" in box.gpuquota("doctor", check=False).stdout


@pytest.mark.slow
@pytest.mark.machine(switches={"pool_ipc": "refused", "mig": True})
def test_mig_mps_wsl_and_a_failed_self_test_are_named(box):
    (box.folder / "control").touch()
    _, found = doctor(box, WSL_DISTRO_NAME="Debian", CUDA_MPS_PIPE_DIRECTORY=box.folder)
    assert [found[check] for check in ("MPS", "WSL", "pool self-test")] == ["warning"] * 3
    assert (found["MIG"], found["limit"]) == ("failed", "ok")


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
        "        cuMemAlloc_v2 = staticmethod(lambda *_: 0)\n"
        "    ctypes.CDLL = Leaky\n"
    )
    assert doctor(box, PYTHONPATH=box.folder)[1]["limit"] == "failed"


def test_report_is_not_lost_to_a_package_with_broken_metadata(box):
    (box.folder / "leftover-1.0.dist-info").mkdir()
    report = json.loads(box.gpuquota("doctor", "--json", PYTHONPATH=box.folder).stdout)
    assert report["ok"] and report["packages"]["msgspec"]

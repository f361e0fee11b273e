"""However it is installed, gpuquota works with no checkout in sight. These tests need a package index."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
TOTAL = (
    "from cuda.bindings import driver as cu; cu.cuInit(0); "
    "cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1]); print(cu.cuMemGetInfo()[2])"
)


def run(*command, cwd, check=True, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GPUQUOTA_", "PYTHON"))}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert not (check and done.returncode), f"{command}:\n{done.stdout}\n{done.stderr}"
    return done


def copy_checkout(folder):
    """A git repository of the files as they are now, committed or not."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ["-c", "user.name=user0", "-c", "user.email=user0@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "copy"]):
        run("git", *arguments, cwd=folder)
    return folder


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder / "an environment", cwd=folder)  # the space is on purpose
    return folder / "an environment" / "bin"


def assert_works(programs, cwd):
    demo = run(programs / "gpuquota", "demo", "--simulated", cwd=cwd).stdout
    assert "This GPU is simulated" in demo and "fails: out of memory" in demo and "and runs" in demo

    job = [programs / "python", "-c", TOTAL]
    sim = [programs / "gpuquota", "sim", "--"]
    assert run(*sim, *job, cwd=cwd, GPUQUOTA_LIMIT="2GiB").stdout == f"{2 << 30}\n"
    assert (
        run(*sim, programs / "gpuquota", "run", "--limit", "3GiB", "--", *job, cwd=cwd).stdout
        == f"{3 << 30}\n"
    )


def test_wheel_built_from_the_sdist_works_and_pip_still_does(tmp_path):
    source = copy_checkout(tmp_path / "source")
    programs = new_environment(tmp_path)
    run(programs / "python", "-m", "pip", "install", "build", cwd=tmp_path)
    run(
        programs / "python", "-m", "build", "--outdir", tmp_path / "dist", cwd=source
    )  # the sdist, then its wheel
    shutil.rmtree(source)
    (sdist,), (wheel,) = (tmp_path.glob(f"dist/*.{kind}") for kind in ("tar.gz", "whl"))

    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", "/cuda.h", "/nvml.h"))]
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.split("/")[0] for name in archive.namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"gpuquota", "gpuquota.pth"}

    run(programs / "python", "-m", "pip", "install", wheel, cwd=tmp_path)
    assert_works(programs, tmp_path)

    # With the variable in .bashrc, right or wrong, and no driver or broker, pip must be able to remove it.
    for limit, arguments in [("4GiB", ["check"]), ("plenty", ["uninstall", "--yes", "gpuquota"])]:
        done = run(programs / "python", "-m", "pip", *arguments, cwd=tmp_path, GPUQUOTA_LIMIT=limit)
        assert "gpuquota:" not in done.stderr
    assert not list(programs.parent.rglob("*gpuquota*"))


def test_install_from_a_git_url_works(tmp_path):
    source = copy_checkout(tmp_path / "source")
    programs = new_environment(tmp_path)
    run(programs / "python", "-m", "pip", "install", f"git+{source.as_uri()}", cwd=tmp_path)
    shutil.rmtree(source)
    assert_works(programs, tmp_path)


def test_checkout_whose_links_are_plain_files_is_refused_with_the_cure(tmp_path):
    source = copy_checkout(tmp_path / "source")
    run("git", "clone", "--config", "core.symlinks=false", source, tmp_path / "clone", cwd=tmp_path)
    done = run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path, check=False)
    assert done.returncode and "core.symlinks=true" in done.stdout + done.stderr

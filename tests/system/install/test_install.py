"""However it is installed, gpuquota works with no checkout in sight. These tests need a package index."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from system.install.installed import assert_works
from system.install.machines import UNOPTIMISED, commit, copy_checkout, new_environment, pip, run

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(900)]


def test_wheel_built_from_the_sdist_works_and_pip_still_does(tmp_path):
    source = copy_checkout(tmp_path / "source")
    programs = new_environment(tmp_path)
    run(programs / "python", "-m", "pip", "install", "build", cwd=tmp_path)
    # The sdist, then its wheel.
    run(programs / "python", "-m", "build", "--outdir", tmp_path / "dist", cwd=source, **UNOPTIMISED)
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


def test_install_from_a_git_url_works_though_a_warning_would_stop_a_developer(tmp_path):
    source = copy_checkout(tmp_path / "source")
    with open(source / "clients/shim/loader/baseline/stat.c", "a") as file:
        file.write("#warning as a later compiler may\n")
    commit(source)
    programs = new_environment(tmp_path)
    strictly = "--config-settings=cmake.define.GPUQUOTA_WERROR=ON"
    done = pip(programs, "install", strictly, source, check=False, **UNOPTIMISED)
    assert done.returncode and "as a later compiler may" in done.stdout + done.stderr

    run(programs / "python", "-m", "pip", "install", f"git+{source.as_uri()}", cwd=tmp_path, **UNOPTIMISED)
    shutil.rmtree(source)
    assert_works(programs, tmp_path)


def test_checkout_whose_links_are_plain_files_is_refused_with_the_cure(tmp_path):
    source = copy_checkout(tmp_path / "source")
    run("git", "clone", "--config", "core.symlinks=false", source, tmp_path / "clone", cwd=tmp_path)
    done = run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path, check=False)
    assert done.returncode and "core.symlinks=true" in done.stdout + done.stderr

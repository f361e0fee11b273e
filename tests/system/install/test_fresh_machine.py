"""On a machine that lacks something, gpuquota either gets it by itself or says in one line what to do."""

import shutil
import sys
from pathlib import Path

import pytest

from system.install.installed import assert_demo_worked
from system.install.machines import (
    COMPILERS,
    UNOPTIMISED,
    copy_checkout,
    new_environment,
    path_without,
    pip,
    run,
)

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(900)]


@pytest.fixture
def source(tmp_path):
    return copy_checkout(tmp_path / "source")


@pytest.fixture
def no_ensurepip(tmp_path):
    """The variable that makes a Python as Debian's is without python3-venv."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ensurepip'] = None")
    return {"PYTHONPATH": tmp_path}


def our_lines(done):
    assert done.returncode
    return [line.strip() for line in (done.stdout + done.stderr).splitlines() if "gpuquota needs" in line]


@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="only Debian splits Python so")
def test_make_demo_needs_no_python3_venv_and_no_cmake_and_passes_a_warning(tmp_path, source, no_ensurepip):
    with open(source / "clients/dlpack/dlpack.c", "a") as file:
        file.write("#warning as a later compiler may\n")
    path = path_without(tmp_path, "cmake", "ninja", "pip*")
    assert_demo_worked(run("make", "demo", cwd=source, PATH=path, **no_ensurepip, **UNOPTIMISED).stdout)
    assert "home = " + path in (source / ".venv/pyvenv.cfg").read_text()


def test_python_with_no_pip_and_no_way_to_get_it_is_told_the_package(tmp_path, source, no_ensurepip):
    path = path_without(tmp_path, "apt-get")
    done = run("make", "demo", f"PYTHON={sys.executable}", cwd=source, check=False, PATH=path, **no_ensurepip)
    (line,) = our_lines(done)
    assert line.endswith("sudo apt install python3-venv")
    assert not (source / ".venv").exists()


def test_python_that_is_too_old_is_told_to_use_a_newer_one(tmp_path, source, conda):
    python = conda("python=3.10") / "python"
    done = run("make", "demo", f"PYTHON={python}", cwd=source, check=False)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode and "Python 3.11 or later" in line and "make demo PYTHON=python3." in line
    assert not (source / ".venv").exists()

    (line,) = our_lines(pip(new_environment(tmp_path, python), "install", source, check=False))
    assert "Python 3.11 or later. Install it with a newer one" in line


def test_machine_with_no_compiler_is_told_to_install_one(tmp_path, source):
    path = path_without(tmp_path, *COMPILERS)
    done = run(shutil.which("make"), "test", f"PYTHON={sys.executable}", cwd=source, check=False, PATH=path)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode and "needs a C compiler" in line and "apt install build-essential" in line

    (line,) = our_lines(pip(new_environment(tmp_path), "install", source, check=False, PATH=path))
    assert "needs a C compiler" in line and line.endswith("from a wheel.")

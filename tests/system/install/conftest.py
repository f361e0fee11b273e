"""Other Pythons and compilers, and the wheel."""

import shutil
import sys

import pytest

from system.install.machines import copy_checkout, run


@pytest.fixture(scope="session")
def conda(once):
    """`conda("python=3.11")` returns the folder of that package's programs. With no version, the newest."""

    def programs(package):
        def create(folder):
            assert shutil.which("micromamba"), "micromamba is not on PATH. Install it, then run this again"
            places = ["--root-prefix", folder.parent / "mamba", "--prefix", folder]
            channel = ["--override-channels", "--channel", "conda-forge"]
            run("micromamba", "create", "--quiet", "--yes", *places, *channel, package, cwd=folder.parent)

        return once(f"conda-{package.replace('=', '-')}", create, turn="mamba") / "bin"

    return programs


@pytest.fixture(scope="session")
def wheel(once):
    """What `make wheel` builds in a fresh checkout."""

    def build(folder):
        run("make", "wheel", f"PYTHON={sys.executable}", cwd=copy_checkout(folder))

    (path,) = once("wheel", build).glob("dist/*")
    return path


@pytest.fixture
def box(box):
    """The installed broker runs the self-test itself, on the Python that is being tried."""
    box.is_tested = False
    return box

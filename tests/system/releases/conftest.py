"""A broker from the future, and the first release."""

import sys
from pathlib import Path

import pytest

from support import ROOT, wait_until
from system.install.machines import UNOPTIMISED, new_environment, pip, run

FIRST_RELEASE = "dd5b400"


@pytest.fixture
def later_broker(box):
    return _serve(box, sys.executable, Path(__file__).with_name("programs") / "later_broker.py")


@pytest.fixture
def first_broker(box, release):
    box.is_tested = False  # so that the verdict, too, is one that it has stored
    return _serve(box, release / "gpuquota", "serve")


def _serve(box, *command):
    broker = box.start(*command)
    wait_until(lambda: "serving" in broker.stderr_text or broker.poll() is not None, "the broker serves")
    assert broker.poll() is None, broker.stderr_text
    return broker


@pytest.fixture(scope="session")
def release(once):
    """The folder of the first release's programs, built from its commit into an environment of its own."""
    if (
        not (ROOT / ".git").exists()
        or run("git", "cat-file", "-e", FIRST_RELEASE, cwd=ROOT, check=False).returncode
    ):
        pytest.skip(f"this checkout lacks commit {FIRST_RELEASE}, so only the frozen fixtures stand for it")

    def build(folder):
        (folder / "source").mkdir(parents=True)
        run("git", "archive", "--output", folder / "source.tar", FIRST_RELEASE, cwd=ROOT)
        run("tar", "-xf", folder / "source.tar", cwd=folder / "source")
        pip(new_environment(folder), "install", folder / "source", **UNOPTIMISED)

    (programs,) = once("release", build).glob("*/bin")
    return programs

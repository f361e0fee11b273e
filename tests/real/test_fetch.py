"""The suite's packages can be fetched, which nobody would otherwise learn before they had a card."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.slow
def test_every_package_comes_as_a_wheel_for_another_python(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/real-card", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, tmp_path / "scripts/real-card", "--fetch", "3.12"], check=True)
    files = list((tmp_path / ".whl").iterdir())
    assert {file.suffix for file in files} == {".whl"}
    assert {"gpustat", "pip", "pyzmq", "pytest"} <= {file.name.split("-")[0] for file in files}

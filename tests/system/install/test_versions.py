"""The newest Python and compilers of conda-forge, and the oldest versions that pyproject.toml allows."""

import json
import os
import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support import ROOT
from system.install.installed import (
    assert_every_part_works,
    assert_python_has_what_the_package_names,
    assert_works,
)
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

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
STRICTLY = ["--verbose", "--config-settings", "cmake.define.GPUQUOTA_WERROR=ON"]


@pytest.mark.parametrize(("compiler", "identity"), [("gcc", "GNU"), ("clang", "Clang")])
def test_newest_compiler_builds_it_with_no_warning_for_the_newest_python(
    box, tmp_path, conda, compiler, identity
):
    programs = new_environment(tmp_path, conda("python") / "python")
    path = f"{conda(compiler)}:{path_without(tmp_path, *COMPILERS)}"  # no CC: it must be found
    done = pip(programs, "install", *STRICTLY, copy_checkout(tmp_path / "source"), PATH=path)

    assert int(re.search(rf"compiler identification is {identity} (\d+)", done.stdout + done.stderr)[1]) >= 15
    assert_python_has_what_the_package_names(programs)
    assert_works(programs, tmp_path)
    assert_every_part_works(box, programs)


def test_lowest_version_of_everything_works(box, tmp_path, conda):
    python = PROJECT["project"]["requires-python"].removeprefix(">=")
    cmake = PROJECT["tool"]["scikit-build"]["cmake"]["version"]
    wanted = [*PROJECT["build-system"]["requires"], *PROJECT["project"]["dependencies"], f"cmake{cmake}"]
    programs = new_environment(tmp_path, conda(f"python={python}") / "python")
    pip(programs, "install", "uv")
    lowest = ["--resolution=lowest-direct", "--only-binary=:all:", "--no-cache", "--python", programs.parent]
    run(programs / "uv", "pip", "install", *lowest, *wanted, cwd=tmp_path)

    listed = json.loads(pip(programs, "list", "--format=json").stdout)
    versions = {each["name"].replace("_", "-"): Version(each["version"]).release for each in listed}
    for requirement in map(Requirement, wanted):
        (floor,) = (Version(each.version).release for each in requirement.specifier if each.operator == ">=")
        assert versions[requirement.name][: len(floor)] == floor, f"{requirement} cannot be that low"

    source = copy_checkout(tmp_path / "source")
    as_it_is = ["--no-build-isolation", "--no-deps"]
    path = f"{programs}:{os.environ['PATH']}"
    done = pip(programs, "install", *STRICTLY, *as_it_is, source, PATH=path, **UNOPTIMISED)
    assert f"using CMake {cmake.removeprefix('>=')}" in done.stdout + done.stderr
    assert_python_has_what_the_package_names(programs)
    assert_works(programs, tmp_path)
    assert_every_part_works(box, programs)

"""Stand-ins for other people's machines: a checkout, a Python, and a PATH that lacks something."""

import os
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

from support import ROOT

COMPILERS = ("cc", "c89*", "c99*", "*gcc*", "*clang*", "*g++*", "c++")
# For a build that is not about the compiler's work. The wheel and the newest compilers' builds are optimised.
UNOPTIMISED = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
# What our own make and pytest have set.
_INHERITED = ("GPUQUOTA_", "PYTHON", "MAKE", "MFLAGS", "WERROR")


def run(*command, cwd, check=True, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    env.pop("CC", None)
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
    run("git", "init", cwd=folder)
    commit(folder)
    return folder


def commit(checkout):
    author = ["-c", "user.name=user0", "-c", "user.email=user0@localhost", "-c", "commit.gpgsign=false"]
    run("git", "add", ".", cwd=checkout)
    run("git", *author, "commit", "--message", "copy", cwd=checkout)


def new_environment(folder, python=sys.executable):
    """Returns the folder of its programs."""
    run(python, "-m", "venv", folder / "an environment", cwd=folder)  # the space is on purpose
    return folder / "an environment" / "bin"


def pip(programs, *arguments, **keywords):
    return run(programs / "python", "-m", "pip", *arguments, cwd=programs.parent, **keywords)


def path_without(folder, *patterns):
    """A PATH with every program of /usr/bin whose name matches no pattern."""
    (folder / "path").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not any(fnmatch(program.name, pattern) for pattern in patterns):
            (folder / "path" / program.name).symlink_to(program)
    return str(folder / "path")

"""Real Apptainer, as a user. It hands its caller's variables to an image that has no gpuquota."""

import os
import re
import shlex
import shutil
import sys

import pytest

from support import ROOT, greedy
from support.box import GPUQUOTA
from support.loading import AUDIT, LIB
from support.login import FIRST_SCRIPT

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]

PROGRAMS = (ROOT / "build/apptainer/bin").resolve()
GREEDY = "env LD_LIBRARY_PATH=/driver /greedy"
LOG_IN = ". /etc/profile.d/gpuquota.sh;"


class Image:
    """The host's /usr and the simulated cards, and nothing else of the host's."""

    def __init__(self, box):
        greedy.need(str(PROGRAMS / "apptainer"))
        program = greedy.build(box)
        self.box, self.root = box, box.own_system()
        self.folder, cards = box.folder / "image", box.machine.env["GPUQUOTA_SIM"]
        for name in ("etc", "usr", "proc", "sys", "dev", "tmp", "var/tmp", cards[1:]):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name in ("etc/passwd", "etc/group", "etc/hosts", "etc/localtime", "etc/resolv.conf"):
            (self.folder / name).touch()
        for name in ("bin", "lib", "lib64"):
            (self.folder / name).symlink_to(f"usr/{name}")
        shutil.copytree(box.machine.library_folder, self.folder / "driver")
        shutil.copy(program, self.folder)
        box.run("chown", "-hR", "user0:user0", self.folder)
        self.flags = f"--no-mount tmp,home,cwd --cwd / -B /usr --bind={cards}"

    def serve(self):
        (self.root / "etc/gpuquota").mkdir()
        (self.root / "etc/gpuquota/config.toml").write_text('[defaults]\nlimit = "2GiB"\n')
        self.box.serve_system(self.root)

    def start(self, before, flags="", command=GREEDY, program="apptainer exec", **variables):
        line = f"{before} {program} {self.flags} {flags} {self.folder} {command}"
        path = f"{PROGRAMS}:{os.environ['PATH']}"
        return self.box.start("sh", "-c", line, user="user0", PATH=path, LD_PRELOAD=None, **variables)

    def assert_capped(self, process, name, limit_gib):
        greedy.assert_capped(self.box, process, name, "user0", limit_gib)
        assert not re.search("ERROR|WARNING|INFO", process.stderr_text), process.stderr_text


def test_container_has_the_limit_that_apptainer_was_started_under(box):
    image = Image(box)
    image.serve()
    box.run("sh", "-ec", box.gpuquota("integrate", "login").stdout)
    image.assert_capped(image.start(LOG_IN), "greedy", 2)

    run = f"{GPUQUOTA} run --limit 3GiB --name 'a $(b)' --"
    image.assert_capped(image.start(run, "--containall", program="apptainer -q exec"), "a $(b)", 3)

    (image.root / "etc/profile.d/gpuquota.sh").write_text(FIRST_SCRIPT)
    image.assert_capped(image.start(LOG_IN, "-ie", program="singularity exec", name="first"), "first", 8)

    # Without the mounts, each command fails to find the module.
    bare = image.start(LOG_IN, command="true", apptainer="0")
    assert bare.wait() == 0 and "cannot be loaded as audit interface" in bare.stderr_text


def test_printed_flags_hold_against_the_variables_of_an_outer_job(box):
    image = Image(box)
    image.serve()
    name = 'it\'s "$a", `b`'
    script = box.gpuquota("integrate", "docker", "--limit", "2GiB", "--name", name).stdout
    flags = re.search(r"apptainer exec --nv(.*?)IMAGE.sif", script, re.DOTALL)[1].replace("\\\n#", "")
    outer = {"LD_AUDIT": AUDIT, "limit": "8GiB", "request": "7GiB", "scope": "process", "job": "outer"}
    image.assert_capped(image.start("", flags, **outer), name, 2)


def test_users_own_broker_is_started_outside_and_paths_stay_text(box):
    image = Image(box)
    home = box.folder / "user0"
    lib = shutil.copytree(LIB, home / "it's a, $lib")
    box.run("mkdir", home / "run", user="user0")
    variables = [f"LD_AUDIT={lib / os.path.basename(AUDIT)}", "GPUQUOTA_LIMIT=1GiB"]
    job = image.start(shlex.join(["env", *variables]), python=sys.executable, dir="user0/run")
    box.machine.env["GPUQUOTA_DIR"] = str(home / "run")
    box.on_close(lambda: os.kill(int((home / "run/broker.lock").read_text()), 15))
    image.assert_capped(job, "greedy", 1)


def test_writable_image_and_a_build_run_as_they_would_without_us(box):
    image = Image(box)
    image.serve()
    words = ["", "a b", "$c", "-w", "'\n\""]
    shown = image.start("", command=f"printf '<%s>' {shlex.join(words)}", LD_AUDIT=AUDIT)
    assert (shown.wait(), shown.stderr_text) == (0, "")
    assert shown.stdout_text == "".join(f"<{word}>" for word in words)

    written = image.start("", "-w", "touch /written", LD_AUDIT=AUDIT)
    assert (written.wait(), written.stderr_text) == (0, "") and (image.folder / "written").exists()
    with_gpus = image.start("", "--nv --writable", "true", LD_AUDIT=AUDIT)
    with_gpus.wait()
    assert "this container is NOT capped" in with_gpus.stderr_text

    (box.folder / "recipe").write_text(f"Bootstrap: localimage\nFrom: {image.folder}\n%test\necho tested\n")
    build = ["apptainer", "build", "--sandbox", "-B", "/usr", box.folder / "user0/built", "recipe"]
    path = f"{PROGRAMS}:{os.environ['PATH']}"
    built = box.run(*build, user="user0", PATH=path, LD_AUDIT=AUDIT, LD_PRELOAD=None)
    assert "tested" in built.stdout and "ld.so" not in built.stderr

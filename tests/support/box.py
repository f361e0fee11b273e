"""One test's computer: cards, a private broker folder, and every process that the test starts.

Keyword arguments in lower case are gpuquota's variables, and others are taken as they stand:
`limit="4GiB", CUDA_VISIBLE_DEVICES="1"`. An int limit or request is bytes, and None unsets.
The first job starts a broker by itself; `serve` starts one on purpose.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

from support import tested, users, wait_until
from support.puppet import PROGRAM, Puppet

GPUQUOTA = str(Path(sysconfig.get_path("scripts")) / "gpuquota")


def cuda_include():
    """The folder of cuda.h: the one named for the build, or else the installed wheel's."""
    named = os.environ.get("GPUQUOTA_CUDA_INCLUDE")
    return Path(named or metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"))


class Process(subprocess.Popen):
    """Leads its own process group. Its output goes to files, so that it never blocks on a pipe."""

    def __init__(self, command, log, **options):
        self._log = log
        with open(f"{log}.out", "ab") as stdout, open(f"{log}.err", "ab") as stderr:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            super().__init__([str(word) for word in command], start_new_session=True, **defaults | options)

    @property
    def stdout_text(self):
        return Path(f"{self._log}.out").read_text(errors="replace")

    @property
    def stderr_text(self):
        return Path(f"{self._log}.err").read_text(errors="replace")

    def end(self):
        if self.returncode is None:  # not reaped, so the group's id is still ours
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class Box:
    def __init__(self, machine, context_bytes, card_bytes):
        self.machine = machine  # the witness; when simulated, also the switches and faults
        self.context_bytes = context_bytes
        self.card_bytes = card_bytes  # of the first card
        self.slack_bytes = getattr(machine, "slack_bytes", 0)  # a simulated card's figures are exact
        self.is_tested = hasattr(machine, "switches")  # see tested.py. Clear it before the first process
        self._has_started = False
        self.folder = Path(tempfile.mkdtemp(prefix="box-"))  # short, for sockets
        self.folder.chmod(0o755)
        self._shared = False
        self._numbers = itertools.count()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder)
        self._cleanup.enter_context(machine)
        self.on_close = self._cleanup.callback
        self.close = self._cleanup.close

    @staticmethod
    def variables(**variables):
        def text(name, value):
            return f"{value}B" if name in ("limit", "request") and isinstance(value, int) else str(value)

        return {
            f"GPUQUOTA_{name.upper()}" if name.islower() else name: value
            if value is None
            else text(name, value)
            for name, value in variables.items()
        }

    def env(self, **variables):
        env = self.machine.env | {"PATH": f"{Path(GPUQUOTA).parent}:{os.environ['PATH']}"}
        return {
            name: value for name, value in (env | self.variables(**variables)).items() if value is not None
        }

    def socket_path(self):
        return str(self.folder / f"{next(self._numbers)}.sock")

    def share(self):
        """From now on every command knows the accounts of users.py, and takes `user="user1"`.

        The broker's folder and state go to the account `service`: start it with `serve(user="service")`.
        """
        if os.geteuid() != 0:
            pytest.skip("only root can start processes under other uids")
        users.write_accounts(self.folder)
        self._shared = True
        Path(self.machine.folder).chmod(0o755)
        for name in ("GPUQUOTA_DIR", "GPUQUOTA_STATE_DIR"):
            folder = Path(self.machine.env[name])
            folder.mkdir(parents=True, exist_ok=True)
            os.chown(folder, users.UIDS["service"], users.UIDS["service"])
        Path(self.machine.env["GPUQUOTA_DIR"]).chmod(0o755)

    def own_system(self):
        """As `share`, and commands see private copies of /etc, /run and /var/lib, so they may change them.

        No variable names a broker or a config any more. Returns the folder that stands for the root.
        """
        self.share()
        root = self.folder / "system"
        for path in users.SYSTEM_FOLDERS:
            (root / path[1:]).mkdir(parents=True)
        subprocess.run(["cp", "-a", "/etc", root], check=True)
        for name in ("GPUQUOTA_DIR", "GPUQUOTA_STATE_DIR", "GPUQUOTA_CONFIG"):
            del self.machine.env[name]
        return root

    def serve_system(self, root, user="service"):
        """The system broker of `own_system`, in the folders that systemd would make for it."""
        for path in (root / "run/gpuquota", root / "var/lib/gpuquota"):
            path.mkdir(exist_ok=True)
            os.chown(path, users.UIDS[user], users.UIDS[user])
        return self.serve(user=user)

    def start(self, *command, user="root", options=None, **variables):
        """Starts a `Process` in the background. `options` are Popen's."""
        assert self._shared or user == "root", "call share() first"
        if self.is_tested and not self._has_started and (state := self.machine.env.get("GPUQUOTA_STATE_DIR")):
            tested.store_pass(self.machine, state)
        self._has_started = True
        if self._shared:
            command = (sys.executable, "-IB", users.__file__, self.folder, user, *command)
        options = {"env": self.env(**variables), "cwd": self.folder} | (options or {})
        process = Process(command, self.folder / str(next(self._numbers)), **options)
        self.on_close(process.end)
        return process

    def run(self, *command, check=True, options=None, **variables):
        """Runs a command to its end, and returns a CompletedProcess with text."""
        process = self.start(*command, options=options, **variables)
        process.wait()
        done = subprocess.CompletedProcess(
            command, process.returncode, process.stdout_text, process.stderr_text
        )
        assert not (check and done.returncode), f"exit {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    def gpuquota(self, *arguments, **keywords):
        return self.run(GPUQUOTA, *arguments, **keywords)

    def python(self, source, *arguments, **keywords):
        return self.run(sys.executable, "-c", textwrap.dedent(source), *arguments, **keywords)

    def puppet(self, *, context=True, run=None, options=None, **variables):
        """A `Puppet`, unmanaged unless it has a limit. `run` is a list of flags for `gpuquota run`."""
        prefix = [] if run is None else [GPUQUOTA, "run", *run, "--"]
        command = [*prefix, sys.executable, PROGRAM]
        puppet = Puppet(self, lambda address: self.start(*command, address, options=options, **variables))
        if context:
            puppet.open_context()
        return puppet

    def compile(self, source, *flags):
        """Builds C text or a Path into a program that is linked to the driver, and returns its path."""
        program = self.folder / f"program{next(self._numbers)}"
        if not isinstance(source, Path):
            program.with_suffix(".c").write_text(source)
            source = program.with_suffix(".c")
        folders = [f"-L{folder}" for folder in self.env().get("LD_LIBRARY_PATH", "").split(":") if folder]
        strict = ["-Wall", "-Wextra", "-Werror", "-isystem", cuda_include()]
        self.run(
            "cc", *strict, source, "-o", program, *flags, *folders, "-l:libcuda.so.1", "-ldl", "-pthread"
        )
        return program

    def configure(self, text):
        """Replaces the broker's default config. It has no headroom unless `text` sets some."""
        text = textwrap.dedent(text)
        Path(self.env()["GPUQUOTA_CONFIG"]).write_text(
            text if "headroom" in text else f'headroom = "0"\n{text}'
        )

    def serve(self, *arguments, **keywords):
        """Starts `gpuquota serve`, and returns its `Process` once it answers and any self-test is over."""
        broker = self.start(GPUQUOTA, "serve", *arguments, **keywords)

        def is_ready():
            assert broker.poll() is None, broker.stderr_text
            # Asked too early, `status` costs as much as the broker's own start. `options` may move the log.
            if "options" not in keywords and "serving " not in broker.stderr_text:
                return False
            status = json.loads(self.gpuquota("status", "--json", check=False).stdout or "{}")
            if (status.get("broker") or {}).get("pid") != broker.pid:
                return False
            return not (self.is_tested and tested.is_testing(status))

        wait_until(is_ready, "the broker is ready")
        return broker

    def status(self):
        """What `status --json` prints."""
        return json.loads(self.gpuquota("status", "--json").stdout)

    def job(self, name=None):
        """The status of the only job, or the only one of that name."""
        jobs = [job for job in self.status()["jobs"] if name in (None, job["name"])]
        assert len(jobs) == 1, jobs
        return jobs[0]

    def job_bytes(self, name=None, field="used_bytes"):
        """That job's figure, summed over its GPUs: what our ledger says."""
        return sum(gpu[field] for gpu in self.job(name)["gpus"])

    def about(self, size_bytes):
        """For comparing with a figure that rests on NVML, as each that includes a context does."""
        return pytest.approx(size_bytes, abs=self.slack_bytes) if self.slack_bytes else size_bytes

    def fit_limit(self, room_bytes):
        """Leaves the only job, which has a context and no block, just this much. Returns its limit.

        It must have started with `context_bytes + room_bytes + slack_bytes`, which is right when simulated.
        """
        if not self.slack_bytes:
            return self.context_bytes + room_bytes
        limit_bytes = self.job_bytes() + room_bytes
        self.gpuquota("resize", self.job()["id"], "--limit", f"{limit_bytes}B")
        return limit_bytes

    def used_bytes(self, index=0):
        """What the card itself says is in use, the holder's context included."""
        return self.machine.used_bytes(index)

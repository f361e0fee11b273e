"""The namespaces that are the cluster's one node: loopback alone, and the machine read-only."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ROOT, wait_until
from support.box import GPUQUOTA
from system.kubernetes import init

PROGRAMS = ROOT / "build/kubernetes"
BUSYBOX = next(PROGRAMS.glob("debian/**/bin/busybox"), None)
NAME = "node"
API_ADDRESS, ADDRESS = "192.0.2.1", "192.0.2.129"  # Kubernetes refuses 127.0.0.1 for both
_NAMESPACES = {"net": "-n", "mnt": "-m", "pid": "-p", "uts": "-u", "ipc": "-i", "cgroup": "-C"}


def machine_state():
    """What Kubernetes and containerd would change, if they ran on the machine itself."""
    settings = {path: Path(path).read_text() for path in init.SETTINGS}
    cgroups = {folder for folder, _, _ in os.walk("/sys/fs/cgroup") if "kube" in folder or "k8s" in folder}
    folders = ("/var/lib/kubelet", "/var/log/pods", "/run/containerd", "/run/cdi", "/etc/cdi")
    return settings, cgroups, list(filter(os.path.exists, folders)), os.uname().nodename


class Node:
    def __init__(self, box):
        if os.geteuid():
            pytest.skip("only root can run a kubelet")
        if not BUSYBOX:
            pytest.fail(f"{PROGRAMS} is not there. Install with: make kubernetes-programs")
        self.box = box
        self._writable = [str(box.folder.resolve()), str(box.machine.folder.resolve())]
        folders = [PROGRAMS / "conda/bin", PROGRAMS / "debian/usr/bin", Path(GPUQUOTA).parent]
        path = ":".join(map(str, [*folders, "/usr/bin:/usr/sbin:/bin"]))
        # None of the caller's variables, which may name a proxy or another cluster.
        self.env = {"PATH": path, "HOME": "/run", "TMPDIR": "/dev/shm", "KUBECONFIG": "/etc/admin.conf"}
        names = ("GPUQUOTA_SIM", "LD_LIBRARY_PATH", "LD_PRELOAD")
        self.driver_env = {name: box.machine.env[name] for name in names}  # for the node's own GPU programs

        unshare = ["unshare", *_NAMESPACES.values(), "--fork", "--kill-child", "--mount-proc"]
        options = {"env": self.env, "stdin": subprocess.PIPE}
        first = box.start(*unshare, sys.executable, "-I", init.__file__, *self._writable, options=options)
        wait_until(lambda: first.stdout_text or first.poll() is not None, "the node is sealed")
        assert first.stdout_text == "sealed\n", first.stderr_text
        box.on_close(first.communicate)  # returns once every process of the node has gone
        (self.init,) = psutil.Process(first.pid).children()
        self.check_isolation()
        self.run(BUSYBOX, "hostname", NAME)
        self.run(BUSYBOX, "ip", "link", "set", "lo", "up")
        for address in (API_ADDRESS, ADDRESS):
            self.run(BUSYBOX, "ip", "address", "add", f"{address}/32", "dev", "lo")

    def check_isolation(self):
        """A kubelet that got past this would change the whole machine's settings."""
        proc = Path(f"/proc/{self.init.pid}")
        for kind in _NAMESPACES:
            assert (proc / "ns" / kind).readlink() != Path("/proc/self/ns", kind).readlink(), kind
        assert not (proc / "net/route").read_text().splitlines()[1:], "the node has a route"
        own_devices = {line.split()[2] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
        mounts = [line.split() for line in (proc / "mountinfo").read_text().splitlines()]
        for _, _, device, _, target, options, *rest in mounts:
            is_private = device not in own_devices and rest[rest.index("-") + 1] in ("tmpfs", "proc")
            is_allowed = is_private or target in self._writable or target.startswith("/run/netns/")
            assert is_allowed or options.startswith("ro"), f"the node can write {target}"
        for path in ("/proc/sys/vm/swappiness", "/sys/fs/cgroup", *init.SETTINGS):
            assert os.statvfs(self.path(path)).f_flag & os.ST_RDONLY, f"the node can write {path}"

    def path(self, path):
        """One of the node's files, as the test reaches it."""
        root = Path(f"/proc/{self.init.pid}/root")
        steps = [root / step.relative_to("/") for step in (Path(path), *Path(path).parents[:-1])]
        assert not any(map(Path.is_symlink, steps)), f"a link in {path} could lead out of the node"
        return steps[0]

    def write(self, path, text, mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)
        return path

    def enter(self):
        assert self.init.is_running(), "the node has ended"
        return ["nsenter", "--target", str(self.init.pid), *_NAMESPACES.values()]

    def start(self, *command, **variables):
        process = self.box.start(*self.enter(), *command, options={"env": self.env | variables})
        self.box.on_close(self.kill, process)
        return process

    @staticmethod
    def kill(process):
        """The command and not its nsenter, which then reaps it. The node cannot end while it has a zombie."""

        def has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children() if process.poll() is None else ():
                    child.kill()
            return process.poll() is not None

        wait_until(has_ended, "the command has ended")

    def run(self, *command, check=True, **variables):
        return self.box.run(*self.enter(), *command, check=check, options={"env": self.env | variables})

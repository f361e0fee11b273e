"""A box's queue of submitted jobs, and the detached processes that work through it."""

import contextlib
import shlex

import psutil

from support import wait_until

# Takes `argv[1]` GiB, and fails if it cannot.
ALLOCATOR = r"""
#include <cuda.h>
#include <stdlib.h>
int main(int count, char **words) {
    CUcontext context;
    CUdeviceptr block;
    if (count < 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 9;
    return cuMemAlloc(&block, (size_t)atoi(words[1]) << 30) ? 1 : 0;
}
"""


class Queue:
    """When the box closes, it ends whatever of the queue is left."""

    def __init__(self, box):
        self.box = box
        self._cards = box.env()["GPUQUOTA_SIM"]
        box.on_close(self.kill_all)

    def submit(self, *command, limit="2GiB", flags=(), **keywords):
        """One word is a line for the shell. Returns the id."""
        words = ["sh", "-c", *command] if len(command) == 1 else command
        return self.box.gpuquota("submit", "--limit", limit, *flags, "--", *words, **keywords).stdout.strip()

    def sweep(self, lines, limit="2GiB", flags=(), **keywords):
        (self.box.folder / "sweep").write_text("".join(f"{line}\n" for line in lines))
        return self.box.gpuquota(
            "submit", "--limit", limit, *flags, "--file", "sweep", **keywords
        ).stdout.split()

    def held(self, name="gate", then="true"):
        """A line that notes its start in NAME.began, and goes on after `release(name)`."""
        path = shlex.quote(str(self.box.folder / name))
        return f"echo $$ >> {path}.began; until [ -e {path} ]; do sleep 0.05; done; {then}"

    def began(self, name="gate", times=1):
        """Waits for that, and returns the pid."""
        wait_until(lambda: len(self.lines(f"{name}.began")) >= times, f"{name} has begun")
        return int(self.lines(f"{name}.began")[-1])

    def release(self, name="gate"):
        (self.box.folder / name).touch()

    def lines(self, name):
        path = self.box.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait(self, *jobs, **keywords):
        return self.box.gpuquota("wait", *(jobs or ["--all"]), check=False, **keywords)

    def logs(self, job, **keywords):
        return self.box.gpuquota("logs", job, **keywords).stdout

    def processes(self, *kinds):
        """Of this box: "guard", "runner", "keeper" or "broker"."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                kind = (
                    "broker" if "gpuquota.broker" in words else "".join(words[:1]).removeprefix("gpuquota-")
                )
                if kind in kinds and process.environ().get("GPUQUOTA_SIM") == self._cards:
                    found.append(process)
        return found

    def kill(self, *kinds):
        found = [process for kind in kinds for process in self.processes(kind)]
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return found

    def kill_all(self):
        """As a power cut would: none of them sees another go."""
        while parents := self.processes("guard", "runner", "keeper"):
            everyone = set(parents)
            for process in parents:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
                    everyone.update(process.children(recursive=True))
            for process in everyone:
                with contextlib.suppress(psutil.Error):
                    process.kill()

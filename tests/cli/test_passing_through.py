"""A command under `run` has the input, terminal, signals and exit status that it would have without."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from support import wait_for_value, wait_until
from support.box import GPUQUOTA

RUN = (GPUQUOTA, "run", "--limit", "1GiB", "--")
# Takes signals one at a time, so that a second copy of one would show.
LISTENER = """
import os, signal
heard = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", os.getpid(), flush=True)
while True:
    print("got", signal.Signals(signal.sigwait(heard)).name, flush=True)
"""


class Terminal:
    """An interactive shell on a real pseudo-terminal."""

    def __init__(self, box):
        self.master, slave = os.openpty()
        box.on_close(os.close, self.master)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        options = streams | {"preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        shell = box.start("bash", "--norc", "--noediting", "-i", options=options, PS1="prompt> ", HISTFILE="")
        box.on_close(self._end_children, psutil.Process(shell.pid))
        os.close(slave)
        self._unread = ""
        self.expect("prompt> ")

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, pattern):
        """Returns all up to the end of the first match."""
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self.master], [], [], 60)[0], f"no {pattern!r} in {self._unread!r}"
            self._unread += os.read(self.master, 4096).decode()
        text, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return text

    @staticmethod
    def _end_children(shell):
        for child in shell.children():  # each leads a group of its own
            child.kill()


def test_input_output_arguments_and_status_pass_through(box):
    (box.folder / "input").write_bytes(b"one\n\xff\x00two")
    with open(box.folder / "input", "rb") as stdin, open(box.folder / "extra", "w") as extra:
        script = f'od -An -tx1; printf "[%s]" "$@" >&2; echo more >/dev/fd/{extra.fileno()}; exit 7'
        arguments = ("--limit", "", "a b", "--", "$HOME")
        options = {"stdin": stdin, "pass_fds": [extra.fileno()]}
        done = box.run(*RUN, "sh", "-c", script, "sh", *arguments, options=options, check=False)
    assert (done.returncode, bytes.fromhex(done.stdout)) == (7, b"one\n\xff\x00two")
    assert done.stderr == "[--limit][][a b][--][$HOME]"
    assert (box.folder / "extra").read_text() == "more\n"

    for number in (signal.SIGSEGV, signal.SIGKILL, signal.SIGINT, signal.SIGPIPE):
        assert (
            box.run(*RUN, "sh", "-c", f"ulimit -c 0; kill -{number:d} $$", check=False).returncode == -number
        )

    (box.folder / "plain").write_text("echo no interpreter line")
    (box.folder / "plain").chmod(0o755)
    assert box.run(*RUN, "./plain").stdout == "no interpreter line\n"


@pytest.mark.slow
def test_the_command_inherits_nothing_of_run_itself(box):
    probe = "exec grep -E '^Sig(Blk|Ign)' /proc/self/status"
    script = f'ls /proc/self/fd; env | grep -vE "^(GPUQUOTA_|LD_AUDIT|CUDA_VISIBLE|_=)" | sort; {probe}'
    locale = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    for prefix in ((), ("nohup",), ("sh", "-c", 'exec "$@" <&-', "sh")):
        without = box.run(*prefix, "sh", "-c", script, **locale)
        assert box.run(*prefix, *RUN, "sh", "-c", script, **locale).stdout == without.stdout


def test_each_signal_reaches_the_command_once_and_a_kill_takes_it_along(box):
    run = box.start(*RUN, sys.executable, "-c", LISTENER)
    command = psutil.Process(int(wait_until(lambda: run.stdout_text.split()[1:])[0]))
    expected = []
    for send in (os.kill, os.killpg):
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
            send(run.pid, signal.Signals[name])
            expected.append(name)
            wait_for_value(lambda: re.findall(r"got (\w+)\n", run.stdout_text), expected)
            run.send_signal(signal.SIGUSR2)  # passed on after any second copy would have been
            expected.append("SIGUSR2")
            wait_for_value(lambda: re.findall(r"got (\w+)\n", run.stdout_text), expected)
    run.kill()
    wait_until(lambda: not command.is_running() or command.status() == psutil.STATUS_ZOMBIE)
    wait_for_value(lambda: box.status()["jobs"], [])


# A second signal goes to the group just after the first has been seen to have gone there.
SIGNAL_AT_THE_WORST_TIME = """
import os, signal
from gpuquota.cli.supervisor import _Bystander
os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
bystander, late = _Bystander(), [signal.SIGINT]

def read_and_signal(pid):
    pending = _Bystander._pending(pid)
    if late:
        os.killpg(0, late.pop())
    return pending

bystander._pending = read_and_signal
os.killpg(0, signal.SIGTERM)
print(*(bystander.was_sent(signal.sigwait({each})) for each in (signal.SIGTERM, signal.SIGINT)))
os.kill(os.getpid(), signal.SIGINT)
print(bystander.was_sent(signal.sigwait({signal.SIGINT})))
"""


def test_signal_to_the_group_is_known_as_such_while_another_is_handled():
    done = subprocess.run([sys.executable, "-c", SIGNAL_AT_THE_WORST_TIME], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True", "False"], done.stderr


def test_the_terminal_and_job_control_are_the_commands_own(box):
    (box.folder / "listener.py").write_text(LISTENER)
    terminal = Terminal(box)
    run = subprocess.list2cmdline(RUN)

    terminal.type(f"{run} sh -c 'test -t 0 -a -t 1 && echo ask$?; read word </dev/tty; echo \"<$word>\"'\n")
    terminal.expect("ask0")
    terminal.type("typed\n")
    terminal.expect("<typed>.*\n.*prompt> ")

    terminal.type(f"{run} {sys.executable} listener.py\n")
    command = psutil.Process(int(terminal.expect(r"ready \d+\r").split()[-1]))
    terminal.type("\x03")
    terminal.expect("got SIGINT")
    fcntl.ioctl(terminal.master, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
    assert "SIGINT" not in terminal.expect("got SIGWINCH")

    for _ in range(2):
        terminal.type("\x1a")
        terminal.expect("Stopped.*\n.*prompt> ")
        assert command.status() == psutil.STATUS_STOPPED
        terminal.type("fg\n")
        wait_until(lambda: command.status() != psutil.STATUS_STOPPED, "the command continues")
    command.kill()
    terminal.expect("Killed.*\n.*prompt> ")

    terminal.type(f"for n in 1 2; do {run} sh -c 'echo round$0; exec sleep 100' $n; done\n")
    terminal.expect("round1")
    terminal.type("\x03")
    assert "round2" not in terminal.expect("prompt> ")


def test_status_is_coloured_only_on_a_terminal_that_wants_it(box):
    box.serve()
    terminal = Terminal(box)
    for prefix, is_coloured in (("TERM=xterm", True), ("TERM=xterm NO_COLOR=1", False), ("TERM=dumb", False)):
        terminal.type(f"NO_COLOR= {prefix} gpuquota status\n")
        shown = terminal.expect("No jobs.*\n.*prompt> ")
        assert ("\x1b[" in shown) == is_coloured

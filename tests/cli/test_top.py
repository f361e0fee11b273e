"""`gpuquota top` in a real terminal of 80 by 24."""

import re

import pytest

from support import GiB, greedy, wait_for_value, wait_until

pytestmark = pytest.mark.simulated


class Terminal:
    def __init__(self, box):
        greedy.need("tmux")
        self._box, self._tmux = box, ["tmux", "-u", "-f", "/dev/null", "-S", box.socket_path()]
        self._run(
            "new-session", "-d", "-x", 80, "-y", 24, "gpuquota top --interval 0.3s; echo left $?; read x"
        )
        box.on_close(self._run, "kill-server")

    def _run(self, *arguments):
        return self._box.run(*self._tmux, *arguments, LANG="C.UTF-8").stdout

    def text(self, *flags):
        return self._run("capture-pane", "-p", *flags)

    def shows(self, pattern):
        try:
            wait_until(lambda: re.search(pattern, self.text(), re.DOTALL), pattern, 60)
        except AssertionError:
            pytest.fail(f"{pattern!r} is not in:\n{self.text()}")

    def answer(self, key, question, text):
        self._run("send-keys", key)
        self.shows(question)
        self._run("send-keys", text, "Enter")

    def press(self, key):
        self._run("send-keys", key)


@pytest.mark.frameworks
def test_top_shows_sorts_filters_resizes_stops_and_outlives_the_broker(box):
    broker = box.serve()
    box.puppet(limit="8GiB", request="4GiB", name="train", allocator="direct").alloc(2 * GiB)
    small = box.puppet(limit="9GiB", request="2GiB", name="[b]x\x1b[2J", allocator="direct")
    box.puppet().alloc(GiB)
    box.start("gpuquota", "run", "--limit", "14GiB", "--name", "queued", "--", "sleep", "600")
    top = Terminal(box)
    top.shows(
        r"train +root +0 +2.2 GiB +4.0 GiB +8.0 GiB +running.*\[b\]x.*queued.*waiting.*python.*unmanaged"
    )
    # Of 78 cells for 16 GiB: train's use and the rest of its request, the small job's, and the stranger's.
    top.shows(" " + "█" * 11 + "▒" * 9 + "█" * 1 + "▒" * 8 + "▓" * 6 + "·" * 43)

    top.press("s")
    top.shows(r"sorted by limit.*\[b\]x.*train +root")
    top.answer("r", 'New limit for job .*"train"', "lots")
    top.shows('"lots"')
    top.answer("r", "New limit", "6GiB")
    wait_for_value(lambda: box.job_bytes("train", "limit_bytes"), 6 * GiB)

    broker.kill()
    broker.wait()
    top.answer("/", "Show rows", "[b]")
    top.shows(r'2 running, 1 waiting.*showing "\[b\]"')
    assert "train  " not in top.text()
    top.answer("k", "Stop job", "y")
    wait_until(lambda: not small.alive())
    top.shows(r"1 running.*ended: \[b\]x")
    top.press("q")
    top.shows("left 0")


def test_top_in_a_pipe_points_to_status(box):
    done = box.gpuquota("top", check=False)
    assert done.returncode == 1 and "gpuquota status" in done.stderr


@pytest.mark.frameworks
@pytest.mark.machine(gpus=[16 * GiB] * 3, switches={"lost_gpu": 0, "mig": "gpu1", "exclusive": "gpu2"})
def test_top_shows_cards_that_cannot_be_served_and_why(box):
    box.serve()
    Terminal(box).shows(
        r"GPU 0 +cannot be read: GPU is lost.*GPU 1 +cannot be used: MIG is on.*GPU 2 .*exclusive"
    )


@pytest.mark.frameworks
def test_top_shows_a_submitted_jobs_log_as_text_and_stops_one_that_waits(box):
    script = r"""
        printf '\033[31mred\033[0m [b]x\n\033]2;title\007\033[2J\n10%%\r99%%\n'
        until [ -e more ]; do sleep 0.1; done; seq 100; sleep 600
    """
    box.gpuquota("submit", "--limit", "16GiB", "--name", "noisy", "--", "sh", "-c", script)
    (box.folder / "sweep").write_text("".join(f"sleep {n}\n" for n in range(600, 750)))
    last = box.gpuquota("submit", "--limit=1GiB", "--priority=low", "--file", "sweep").stdout.split()[-1]
    top = Terminal(box)
    top.shows(r"1 running, 150 waiting.* 0% busy.*noisy +root +0 .*running")

    top.press("l")
    top.shows(r"red \[b\]x *\n\\x1b\]2;title\\x07\\x1b\[2J *\n99%")
    assert top._run("display-message", "-p", "#{pane_title}").strip() != "title"
    top.press("k")
    (box.folder / "more").touch()
    top.shows(r"\n99\b.*\n100\b")
    top.press("q")
    top.shows("sorted by use")
    assert "Stop job" not in top.text()

    top.answer("/", "Show rows", "sleep 749")
    top.shows("low priority; sleep 749")
    top.answer("k", f"Stop job {last}", "y")
    top.shows("1 running, 149 waiting")
    assert last not in [job["id"] for job in box.status()["jobs"]]


@pytest.mark.frameworks
def test_top_shows_a_parked_job_and_what_it_has_on_the_host(box):
    box.puppet(limit="8GiB", name="chat", park_after="1h").alloc(GiB)
    box.gpuquota("park", "chat")
    Terminal(box).shows(r"0 running, 0 waiting, 1 parked.*chat [^\n]* parked.*1.2 GiB in host memory")

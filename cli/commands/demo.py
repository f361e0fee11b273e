"""Watch a greedy job starve its neighbour, then the same two jobs under gpuquota, then an idle job parked.

The first act fills a whole card for a moment, so the demo picks a GPU on which nothing computes. If there
is none, it uses a simulated one, and says so. It has a broker of its own, and leaves nothing behind.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuquota.broker.cards import nvml
from gpuquota.broker.cards.card import find_cards, read_cards
from gpuquota.cli.commands import sim
from gpuquota.cli.output import plain, wants_colour
from gpuquota.clients.environment import without_job
from gpuquota.quota import kinds
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import GIB, MIB, format_bytes, spell_bytes
from gpuquota.simulator.machine import Machine

_GPUQUOTA = [sys.executable, "-P", "-m", "gpuquota"]
_JOB = [sys.executable, "-P", str(Path(__file__).parent.with_name("demo_job.py"))]
_SIMULATED_CARD_BYTES = 16 * GIB
_LEAST_FREE_BYTES = 4 * GIB  # an eighth must hold a context
_VERDICT_LOOKS = 200
_PARK_AFTER = "0.2s"
_DATA_BYTES = 512 * MIB


@dataclass(frozen=True)
class _Outcome:
    held_bytes: int
    total_bytes: int


def configure(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--device", metavar="INDEX_OR_UUID", help="use this GPU, even if others are using it")
    choice.add_argument(
        "--simulated", action="store_true", help="use a simulated GPU, even if there is a real one"
    )


def main(options: argparse.Namespace) -> int:
    if options.simulated:
        return _start_again_simulated()
    if options.device is not None:
        card = _named_card(options.device)
    else:
        try:
            card = _idle_card()
        except Error as error:
            print(f"Not using a real GPU: {str(error).splitlines()[0]}", flush=True)
            return _start_again_simulated()

    print(f"GPU {card.index}: {plain(card.name)}, {format_bytes(card.total_bytes)}.")
    if "Simulated" in card.name:
        print("This GPU is simulated. The jobs, the broker and the limits are the real ones.")
    quarter_bytes = card.free_bytes // 4 // GIB * GIB
    env = without_job(os.environ) | {"CUDA_VISIBLE_DEVICES": card.uuid}
    _show_starvation(env, needed_bytes=quarter_bytes // 2)
    _heading("2. With gpuquota: the same two programs, unchanged")
    _prompt("gpuquota serve &")
    with _broker(env) as served:
        _show_sharing(dict(served), needed_bytes=quarter_bytes // 2, quarter_bytes=quarter_bytes)
        _show_parking(served, limit=spell_bytes(3 * quarter_bytes))
    _heading("Cap a job of your own")
    print("   GPUQUOTA_LIMIT=4GiB python train.py\n   gpuquota run --limit 4GiB -- ./any-program")
    return 0


def _show_starvation(env: dict[str, str], needed_bytes: int) -> None:
    _heading("1. Without gpuquota")
    with contextlib.ExitStack() as jobs:
        _prompt("python greedy.py &")
        greedy = jobs.enter_context(_job(env))
        _report_greedy(greedy)
        _prompt("python neighbour.py")
        _report_neighbour(jobs.enter_context(_job(env, needed_bytes)), needed_bytes)


def _show_sharing(env: dict[str, str], needed_bytes: int, quarter_bytes: int) -> None:
    with contextlib.ExitStack() as jobs:
        if _verdict(env, "self_test")[0]:  # by default, only PyTorch gets them
            _prompt("export GPUQUOTA_ALLOCATOR=pool")
            env["GPUQUOTA_ALLOCATOR"] = "pool"

        def start(name: str, limit_bytes: int, wanted_bytes: int | None) -> _Outcome:
            limit = spell_bytes(limit_bytes)
            _prompt(f"GPUQUOTA_LIMIT={limit} python {name}.py &")
            variables = {"GPUQUOTA_LIMIT": limit, "GPUQUOTA_NAME": name, "GPUQUOTA_WAIT": "30s"}
            return jobs.enter_context(_job(env | variables, wanted_bytes))

        greedy = start("greedy", 2 * quarter_bytes, None)
        _report_greedy(greedy)
        neighbour = start("neighbour", quarter_bytes, needed_bytes)
        _report_neighbour(neighbour, needed_bytes)
        _prompt("gpuquota status")
        subprocess.run([*_GPUQUOTA, "status"], env=env, check=False)
    if greedy.held_bytes > 2 * quarter_bytes or neighbour.held_bytes < needed_bytes:
        raise Error("the limits did not work on this GPU. Please report it, with the output above")


def _show_parking(env: dict[str, str], limit: str) -> None:
    _heading("3. An idle job steps aside, and comes back by itself (experimental)")
    env = env | {"GPUQUOTA_LIMIT": limit, "GPUQUOTA_WAIT": "30s"}
    _prompt(f"GPUQUOTA_LIMIT={limit} GPUQUOTA_PARK_AFTER={_PARK_AFTER} python notebook.py &")
    with _job(
        env | {"GPUQUOTA_NAME": "notebook", "GPUQUOTA_PARK_AFTER": _PARK_AFTER}, _DATA_BYTES
    ) as notebook:
        print(f"   notebook   holds {format_bytes(notebook.held_bytes)} of data, and falls idle")
        works, detail = _verdict(env, "parking")
        if not works:
            print(plain(f"   Jobs cannot be parked here: {detail or 'the self-test has not ended'}"))
            return
        _prompt(f"GPUQUOTA_LIMIT={limit} python train.py")
        with _job(env | {"GPUQUOTA_NAME": "train"}, _DATA_BYTES) as train:
            if not train.held_bytes:
                raise Error("the notebook was not parked. Please report it, with the output above")
            print(f"   train      has its {limit}, since the notebook is parked in host memory", flush=True)
    print("   notebook   is used again: it wakes, and finds its data as it was")


def _report_greedy(greedy: _Outcome) -> None:
    total, held = format_bytes(greedy.total_bytes), format_bytes(greedy.held_bytes)
    print(f"   greedy     sees {total}, and takes {held}: all that it can get")


def _report_neighbour(neighbour: _Outcome, needed_bytes: int) -> None:
    verdict = "runs" if neighbour.held_bytes >= needed_bytes else "fails: out of memory"
    needed, held = format_bytes(needed_bytes), format_bytes(neighbour.held_bytes)
    print(f"   neighbour  needs {needed}, gets {held}, and {verdict}")


@contextlib.contextmanager
def _job(env: dict[str, str], wanted_bytes: int | None = None) -> Iterator[_Outcome]:
    """Starts a job, and waits until it has all that it will get. It holds that until the block ends."""
    command = _JOB if wanted_bytes is None else [*_JOB, str(wanted_bytes)]
    pipe = subprocess.PIPE
    # In a session of its own, so that Ctrl-C prints no traceback of its. It ends when its stdin does.
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, start_new_session=True) as job:
        assert job.stdout is not None
        if report := job.stdout.readline():
            yield _Outcome(**json.loads(report))
    if job.returncode or not report:
        raise Error("one of the demo's jobs failed, for the reason above")


@contextlib.contextmanager
def _broker(env: dict[str, str]) -> Iterator[dict[str, str]]:
    """Serves from a new folder, and gives the environment that leads there."""
    with tempfile.TemporaryDirectory(prefix="gpuquota-demo-") as folder:
        Path(folder, "config.toml").write_text('headroom = "0"\n')
        env = env | {
            "GPUQUOTA_DIR": folder,
            "GPUQUOTA_STATE_DIR": folder,
            "GPUQUOTA_CONFIG": f"{folder}/config.toml",
        }
        log_path = Path(folder, "serve.log")
        with (
            log_path.open("w") as log,
            subprocess.Popen([*_GPUQUOTA, "serve"], env=env, stderr=log) as broker,
        ):
            try:
                yield env
                if broker.poll() is not None:
                    raise Error(f"the demo's broker ended early:\n{log_path.read_text()}")
            finally:
                broker.terminate()


def _verdict(env: dict[str, str], test: str) -> tuple[bool, str | None]:
    """Waits for a self-test, by its key in `status`. Returns whether it passed, and the detail."""
    for _ in range(_VERDICT_LOOKS):
        status = subprocess.run([*_GPUQUOTA, "status", "--json"], env=env, capture_output=True, check=False)
        gpus = json.loads(status.stdout or "{}").get("gpus", [])
        gpu: dict[str, str] = next((gpu for gpu in gpus if gpu["uuid"] == env["CUDA_VISIBLE_DEVICES"]), {})
        verdict, detail = gpu.get(test), gpu.get(f"{test}_detail")
        if verdict in ("passed", "failed") or (verdict == "untested" and (detail or test == "self_test")):
            return verdict == "passed", detail
        time.sleep(0.1)
    return False, None


def _start_again_simulated() -> int:
    return sim.run_on(Machine([_SIMULATED_CARD_BYTES]), [*_GPUQUOTA, "demo", "--device", "0"])


def _idle_card() -> nvml.CardReading:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Read without graphics clients: a desktop is no reason to pass a card over.
    cards = [card.reading_or_problem() for card in find_cards()[1]]
    if visible is not None:
        cards = [card for card in cards if any(_is_named(card, name) for name in visible.split(","))]
        if not cards:
            raise Error("CUDA_VISIBLE_DEVICES names none.")
    for card in cards:
        if not (card.processes or kinds.EXCLUSIVE in card.traits) and card.free_bytes >= _LEAST_FREE_BYTES:
            return card
    raise Error(
        f"none is idle with {format_bytes(_LEAST_FREE_BYTES)} free. To use one that is busy, pass --device."
    )


def _named_card(name: str) -> nvml.CardReading:
    cards = [card for card in read_cards() if _is_named(card, name)]
    if len(cards) != 1:
        raise Error(f'"{name}" is not the index or the UUID of one GPU. See: gpuquota status')
    if cards[0].problem:
        raise Error(f"GPU {cards[0].index} {kinds.problem_phrase(cards[0].traits)}: {cards[0].problem}")
    if cards[0].free_bytes < _LEAST_FREE_BYTES:
        raise Error(
            f"the demo needs {format_bytes(_LEAST_FREE_BYTES)} free, and GPU {cards[0].index} has "
            f"{format_bytes(cards[0].free_bytes)}. Try: gpuquota demo --simulated"
        )
    return cards[0]


def _is_named(card: nvml.CardReading, name: str) -> bool:
    name = name.strip()
    return name == str(card.index) or (name.startswith("GPU-") and card.uuid.startswith(name))


def _heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if wants_colour(sys.stdout) else f"\n{text}", flush=True)


def _prompt(command: str) -> None:
    print(f"   $ {command}", flush=True)

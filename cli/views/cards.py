"""`status` with no broker: what the driver and the config can tell. The rest is unknown, never zero."""

import contextlib
import os
import sys

import psutil

from gpuquota.broker.cards.card import read_cards
from gpuquota.broker.cards.nvml import CardReading
from gpuquota.broker.core.database import may_hold_jobs
from gpuquota.broker.daemon import preview
from gpuquota.broker.daemon.paths import Settings
from gpuquota.cli.output import plain, say
from gpuquota.cli.views.export import print_report
from gpuquota.cli.views.report import card_notes, process_row, render_queue, size, table
from gpuquota.cli.views.table import Style
from gpuquota.quota import kinds
from gpuquota.quota.errors import ConfigError
from gpuquota.quota.folder import choose_folder
from gpuquota.quota.messages import STATUS_SCHEMA, GpuStatus, JobStatus, Status, UnmanagedStatus
from gpuquota.quota.sizes import format_bytes
from gpuquota.quota.text import printable


def show_cards(waiting: list[JobStatus], as_json: bool, *, is_own: bool, every_job: bool) -> None:
    cards = read_cards()
    foreseen = _foreseen(cards) if is_own else []
    if as_json:
        gpus = [_without_self_test(gpu) for gpu in foreseen] or [_gpu(card) for card in cards]
        unmanaged = [process for card in cards for process in _processes(card)]
        known = {"schema": STATUS_SCHEMA, "gpus": gpus, "jobs": waiting, "unmanaged": unmanaged}
        print_report(dict.fromkeys(Status.__struct_fields__) | known)
        return
    style = Style.of(sys.stdout)
    for card in cards:
        used_bytes = _used_bytes(card)
        print(style.paint(plain(f"GPU {card.index}  {card.name}"), "bold"))
        bar = style.bar(
            used_bytes or 0, card.total_bytes if card.problem else used_bytes or 0, card.total_bytes
        )
        room = "".join(
            f", {format_bytes(g.available_bytes)} available" for g in foreseen if g.uuid == card.uuid
        )
        print(f"  {bar}  {size(used_bytes)} of {size(card.total_bytes or None)} used{room}")
        for line in card_notes(card.problem, card.traits, kinds.notes(card.traits), style):
            print(line)
        rows = [process_row(process) for process in _processes(card)]
        for line in table(("PROCESS", "COMMAND", "USER", "USED"), "<<<>", rows, style):
            print(line)
        print(flush=True)
    for line in render_queue(waiting, style, every_job=every_job):
        print(line)
    sys.stdout.flush()


def _foreseen(cards: list[CardReading]) -> list[GpuStatus]:
    """As the next broker will find them. Nothing if that depends on jobs that the last one left."""
    settings = Settings(choose_folder(os.environ, os.geteuid(), os.path.exists), None)
    try:
        return [] if may_hold_jobs(settings.state_folder) else preview.gpus(settings.read_config(), cards)
    except ConfigError as error:
        say(f"warning: no broker can start: {error}")
        return []


def _without_self_test(gpu: GpuStatus) -> dict[str, object]:
    return dict(gpu) | {"allocator": None, "self_test": None, "parking": None}


def _gpu(card: CardReading) -> dict[str, object]:
    known = {"index": card.index, "uuid": card.uuid, "name": card.name, "total_bytes": card.total_bytes}
    kind = {"problem": card.problem, "traits": sorted(card.traits), "notes": kinds.notes(card.traits)}
    room = {"used_bytes": _used_bytes(card), "available_bytes": 0 if card.problem else None}
    return dict.fromkeys(GpuStatus.__struct_fields__) | known | kind | room


def _used_bytes(card: CardReading) -> int | None:
    if card.problem or kinds.UNMEASURED in card.traits:
        return None
    return max(0, card.total_bytes - card.reserved_bytes - card.free_bytes)


def _processes(card: CardReading) -> list[UnmanagedStatus]:
    found = []
    for pid, used_bytes in sorted((card.processes or {}).items()):
        user = name = None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            user, name = printable(process.username()), printable(process.name())
        found.append(UnmanagedStatus(pid, user, name, card.uuid, used_bytes, None))
    return found

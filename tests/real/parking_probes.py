"""Questions about the driver's checkpoint, asked as in probes.py. The riskiest come last.

Each has a small process of its own. None restores without room, or with imported or exported memory.
"""

import os
import time

from real.probes import PATTERN, SLAB_BYTES, client, not_run, survived
from support import GiB, MiB, wait_until

SIZES_BYTES = (64 * MiB, 512 * MiB)
ROOM_BYTES = 4 * GiB  # several times what any probe holds
LAG_PATIENCE_SECONDS = 10

PROBES = {}


def probe(function):
    PROBES[function.__name__] = function
    return function


def checkpointer(box, **keywords):
    puppet = client(box, **keywords)
    puppet.execute("from checkpoint_calls import *")
    return puppet


def why_not(box):
    """Why no probe of parking can run here."""
    if box.card_bytes < 2 * ROOM_BYTES:
        return "the card is too small to be sure of room for a restore"
    puppet = checkpointer(box)
    reason = puppet.why_no_checkpoints()
    puppet.exit()
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")
    return reason


def ms_until(condition):
    """None if it is never so."""
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > LAG_PATIENCE_SECONDS:
            return None
        time.sleep(0.002)
    return 1000 * (time.monotonic() - began)


def leave(box, puppet, found):
    """Locks and checkpoints, and notes each step in `found`. Returns whether the memory has left."""
    host_bytes, free_bytes = puppet.host_bytes(), puppet.nvml_free_bytes()
    for name in ("Lock", "Checkpoint"):
        found[name] = puppet.step(name)
        if found[name]["result"]:
            return False
    found["nvml_lag_ms"] = ms_until(lambda: puppet.nvml_free_bytes() > free_bytes + box.context_bytes // 2)
    found["host_growth_bytes"] = puppet.host_bytes() - host_bytes
    return True


def cycle(box, puppet, pointer):
    """Of a puppet that is alone on the card, and has PATTERN at `pointer`."""
    found = {"card_bytes": box.used_bytes()}
    if not leave(box, puppet, found):
        return found
    if puppet.nvml_free_bytes() < ROOM_BYTES:
        return found | {"Restore": not_run("the card has too little free")}
    puppet.send("step", "Restore")
    peak_bytes = 0
    while not puppet.answered(0.0005):
        peak_bytes = max(peak_bytes, box.used_bytes())
    found["Restore"] = puppet.receive()
    # NVML is sampled, so a short peak may be missed.
    found["restore_extra_bytes_at_least"] = max(peak_bytes, box.used_bytes()) - found["card_bytes"]
    if not found["Restore"]["result"]:
        found["Unlock"] = puppet.step("Unlock")
        found["data_intact"] = not found["Unlock"]["result"] and puppet.values_at(pointer) == [PATTERN]
    return found


def filled(puppet, size_bytes):
    pointer = puppet.alloc(size_bytes)
    puppet.fill(pointer, PATTERN, size_bytes)
    return pointer


def end(box, puppet):
    puppet.kill()
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")


@probe
def checkpoint_cycle(box):
    """Whether a process can checkpoint itself with no root, how fast, and at what cost in memory."""
    keywords = {}
    if os.geteuid() == 0:
        box.share()
        keywords = {"user": "user1"}
    answers = {}
    for size_bytes in SIZES_BYTES:
        puppet = checkpointer(box, **keywords)
        answers["uid"] = puppet.evaluate("os.geteuid()")
        answers[f"{size_bytes // MiB}MiB"] = survived(
            puppet, lambda puppet=puppet, size=size_bytes: cycle(box, puppet, filled(puppet, size))
        )
        end(box, puppet)
    return answers


@probe
def calls_under_lock(box):
    """Which calls block while the process is locked, and whether /proc shows their threads in the driver."""
    puppet = checkpointer(box)
    return survived(puppet, lambda: puppet.try_calls_under_lock(filled(puppet, MiB)))


@probe
def exit_while_parked(box):
    """Whether a checkpointed process can end or be killed, and the card then serves the next."""
    answers = {}
    for how in ("kill", "exit"):
        puppet, found = checkpointer(box), answers.setdefault(how, {})
        filled(puppet, SIZES_BYTES[0])
        if leave(box, puppet, found):
            puppet.send("evaluate", "sys.exit()" if how == "exit" else "os.kill(os.getpid(), 9)")
            found["ended_after_ms"] = ms_until(lambda puppet=puppet: not puppet.alive())
        end(box, puppet)
        following = box.puppet(context=False)
        found["next_context"] = following.try_open()
        end(box, following)
    return answers


@probe
def private_pool(box):
    """Whether memory from a pool that was never shared survives a checkpoint."""
    puppet = checkpointer(box)
    pointer = puppet.pool_alloc(puppet.private_pool(), SLAB_BYTES)
    puppet.fill(pointer, PATTERN, 4096)
    return survived(puppet, lambda: cycle(box, puppet, pointer))

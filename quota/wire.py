"""The format between a job's process and the broker. The shim's C header is generated from this file.

Messages travel on a unix SEQPACKET socket. Each is one `Frame`, followed by text. A request carries
an `id`, and gets exactly one `OK`, `DENIED` or `REFUSED` with that id; replies may overtake each other.
A request that a lost connection left unanswered is sent again on the next.
The text of a reply or a `NOTICE`, where there is any, is a finished message for the user's stderr.

Credit lives in a `Page` that the broker shares with all processes of one job, so that any of them can
add up the job's use without a message. Every field has one writer, and nobody takes a lock:

    process, spending    used += n;  fence;  if used > granted: ask with CREDIT, and undo if denied
    broker, taking back  granted = 0;  fence;  granted = min(what it had granted, used)

One of the two always sees the other's write. `used` is the process's own total, slabs included, so a
new broker needs nothing from the old one to know it. The broker believes its own record of `granted`,
never the page's, and counts `min(used, granted)`.

`version` and `kind` keep their place in every version, as does the text of `REFUSED`.
"""

import ctypes
import enum
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64

from gpuquota.quota import options
from gpuquota.quota.tree import IDENTITY

VERSION = 1
SOCKET_NAME = "shim.sock"
PLACING_NAME = "placing"  # a file beside the socket, while the config has a default for `gpus`
PARKING_NAME = "parking"  # another, while its idle policy is to park
MAX_TEXT_BYTES = 8192
MAX_GPUS = 64
MAX_ROWS = 4096
SLAB_UNIT_BYTES = 32 << 20  # the driver backs a pool in chunks of this size
MAX_SLAB_BYTES = 4 << 30  # importing more than 128 chunks overruns a buffer in the driver
RESTORE_FRESH_MS = 2000
FOREVER = 2**64 - 1
PIN_MARK = 33  # F_SETSIG on each exported descriptor. glibc keeps this signal, so no program's file has it


class Kind(enum.IntEnum):
    # From the process.
    HELLO = 1
    """First on every connection. Text: `key=value` entries, each ended by NUL (see `HELLO_KEYS`).
    `count` is the sender's pid, for a sandbox whose sockets do not name their peers.
    OK carries the page's descriptor, and in `size` GPUQUOTA_WAIT in milliseconds or `FOREVER`. Its
    text is not a message but the job's key, to be sent as `resume` on any later connection.
    With `Flag.PARKS` the job may be parked, and `count` is how many milliseconds with no call are *quiet*."""
    OPEN = 2
    """Asks for a row for `gpu`, which admits to nothing. OK gives the index in `row`, and `Flag.POOL`
    or `Flag.POOL_PYTORCH` if slabs may be asked for.
    After a reconnection it has `Flag.RESUMED`, the bytes in use in `size`
    and the live contexts in `count`; the broker has filled in `used` and `granted` when it answers.
    From `Step.CHECKPOINT` until it is restored, `slab` is then the size that `Step.NOTE` gave.
    With `Flag.QUIET` the process only looks at the GPU, and does not print a refusal.
    A process that closed its descriptors reconnects to the same broker in this way, and keeps its slabs."""
    CONTEXT = 3
    """A context is about to be made on `gpu`. Admits the job if need be, which may take long, and
    charges an estimate. A `MEASURE` follows every OK, whether or not the driver made the context.
    With `Flag.PATIENT` it may also wait as an `AWAIT` does."""
    MEASURE = 4
    """Memory with no size argument may have changed; `count` is the live contexts on `gpu`. With
    `Flag.CREATED` the answer is DENIED if the new context does not fit, and the process destroys it.
    With no context and nothing used, the process has left the GPU."""
    CREDIT = 5
    """Asks that `granted` be at least `size`, for a block of `count` bytes that `used` already
    includes. Admits the job if need be. With `Flag.QUIET` a denial is not counted or explained, and
    nobody is waited for: the process has another way to serve the block. With `Flag.PATIENT`, a call that
    is to wait gets a silent DENIED with that flag. The process undoes its charge, and sends `AWAIT`."""
    SLAB = 6
    """Asks for a slab of `size` bytes, already charged to `used`. OK carries the pool's descriptor,
    the pointer's export data in `blob`, and `slab`. With `Flag.VMM` the descriptor is of a cuMemCreate
    handle, of any size. DENIED is silent: the block goes direct. A slab's id is random and not 0, so
    that no later broker uses it again."""
    RETURN = 7
    """The process has let go of `slab`. OK comes when the card has the memory back, or at once for a
    slab that this broker does not know. Only then is it refunded. Where a `SLAB` got no answer, `slab`
    is 0 and `count` repeats that request's, which is a number of the process's choosing."""
    TRIMMED = 8
    """Answers `TRIM`, and gets no reply."""
    ATTACH = 9
    """Asks for another process's `slab`, to open a block that it shared through cuIpc. OK is as for `SLAB`,
    with the slab's `size`, and charges nothing. DENIED, with no text, if it is not this user's. If its
    owner returns it or dies meanwhile, it stays charged in `Share.fixed` until the last `DETACH`."""
    DETACH = 10
    AWAIT = 11
    """Waits for credit for `count` bytes more than `used`, which does not include them: so the process needs
    to hold no lock, and its other threads go on. A `NOTICE` comes within seconds, and hanging up ends the
    wait. After OK the process charges as usual, and may be told to wait again. It may be parked
    meanwhile, and then gets OK with no credit."""
    RELIEVING = 12
    """The program has begun (`count` is 1) or finished (0) giving back. It gets no reply, and is sent only
    after a `PRESSURE` with `Flag.PATIENT`."""
    SPILL = 16
    """Sets all that the process has spilled from `gpu` to one place to `size`. `blob` starts with the
    peer's UUID, or is zero for the host. It comes before a block is made and after one is freed. DENIED is
    silent, and its `size` is how much more would fit there. With `Flag.RESUMED` it only reports what is
    held, as after a reconnection."""
    SHARE = 24
    """Asks for the shared buffer that the text names: with `Flag.CREATE` a new one of `size` bytes, with
    `Flag.JOIN` one that is published, with both whichever applies. `slab` is a random number for this use of
    it, and `count` how many milliseconds to wait, or `FOREVER`. It needs no row. OK carries a cuMemCreate
    descriptor, the buffer's number in `slab`, its size as asked in `count` and as mapped in `size`, and
    `Flag.CREATED` if it is to be filled. For this and the next two, DENIED's text is a `messages.Failure`."""
    MAPPED = 25
    """Reports the use `slab` of the buffer `count`, with its name, its `size` as asked and its descriptor:
    to each new broker, and to publish it. `Flag.CREATED` says that it is still being filled."""
    UNSHARE = 26
    """The use `slab` is unmapped and its descriptor closed, or is no longer waited for."""
    ROOM = 32
    """The driver has refused a call for lack of memory, so the job's ballast is to leave `size` bytes of
    `gpu` free for this process, until the next `ROOM`. It charges nothing. The answer comes when the ballast
    has moved: OK if some is left, and a silent DENIED if not. Only after `Flag.BALLAST`."""
    PARKING = 40
    """Says how the process stands, for all its GPUs, and gets no reply. It is sent after each change, and
    before the first `OPEN` on a connection, by a process whose calls can be stopped. Only after `Flag.PARKS`,
    or in a `Stage` other than RUNNING. `count` is the `Stage`, and `slab` the number of the last `PARK` that
    it has acted on, or 0 on a new connection. With `Flag.QUIET`, `size` is how many milliseconds ago its last
    call was. `row` is for how many GPUs a `Step.NOTE` holds. The text, which has no "gpuquota: " or full
    stop, says what keeps it from being parked."""
    PLACE = 48
    """Before cuInit, alone on a connection of its own: asks which GPUs the process is to see. It is as a
    `HELLO`, with the entries of `greeting.Sight` too. It may wait for room, and hanging up leaves the queue.
    OK's text is empty if nothing is to change, and else two lists with a space between them: all the job's
    GPUs, and this process's CUDA_VISIBLE_DEVICES. A broker that is older than this refuses it."""
    ASIDE = 49
    """Alone on a connection of its own, from a broker that is starting for the GPUs whose UUIDs are the text,
    with commas between. `count` is as in `HELLO`. After OK the broker that was asked leaves, and after
    DENIED it stays."""

    # From the broker.
    OK = 64
    DENIED = 65
    """No room: the program gets out-of-memory. `size` is the job's limit and `count` its use."""
    REFUSED = 66
    """Cannot be served at all: a bad setting, an unknown GPU, another version."""
    NOTICE = 67
    TRIM = 68
    """A sibling is short on `gpu`: give back empty slabs and what the program's pools keep unused."""
    PRESSURE = 69
    """Others wait for `size` bytes that the job holds on `gpu`: trim, and ask the program."""
    PARK = 70
    """`count` is a `Step`, and `slab` the order's number. The process changes its `Stage` before it reads on,
    and answers with `PARKING` when the step is over. One that its stage does not allow is only answered."""


class Step(enum.IntEnum):
    LOCK = 1
    """Drop PyTorch's cache, stop the program's calls, and have the driver lock the process. Where that is in
    doubt, it stays RUNNING and says why."""
    NOTE = 2
    """`size` is all that it has on `gpu`, for a broker that has lost its store. It is not answered."""
    CHECKPOINT = 3
    RESTORE = 4
    """`size` is the time of day in milliseconds, or 0. A process that was stopped may come to this long after
    the room was proved: past `RESTORE_FRESH_MS` it only says that it is PARKED. No namespace has another
    time of day, as it may have another monotonic clock."""
    UNLOCK = 5
    """Also calls off a LOCK that is under way. A process that is LOCKED does this if it loses its broker."""


class Stage(enum.IntEnum):
    RUNNING = 0
    LOCKING = 1
    LOCKED = 2  # also after a restore, and after a checkpoint that failed
    LEAVING = 3
    PARKED = 4
    RETURNING = 5
    LOST = 6  # the driver will not let it run again


class Flag(enum.IntFlag):
    OBSERVER = 1  # HELLO: only reads the page, as the NVML shim does
    BUFFERS = 2  # HELLO: holds buffers of the Python API; the process's other memory is not this job's
    RESUMED = 4
    POOL = 8
    CREATED = 16
    QUIET = 32
    VMM = 64
    CARD_FULL = 128  # DENIED: the card is short, not the job's limit
    CREATE = 256
    JOIN = 512
    SPILL_PEER = 1024  # OK to OPEN: the job may spill to other GPUs
    SPILL_HOST = 2048
    KEEP = 4096  # a shared buffer stays when nobody uses it
    ABANDONED = 8192  # MAPPED: its creator has freed it unpublished, though a tensor still maps it
    POOL_PYTORCH = 16384  # OK to OPEN: slabs are for PyTorch's caching allocator alone
    PATIENT = 32768  # its sender can wait: see CONTEXT, CREDIT and RELIEVING
    BALLAST = 1 << 20  # OK to OPEN: the job has `--hold`
    PARKS = 1 << 21  # OK to HELLO
    WANTED = 1 << 22  # PARKING: a call of the program waits to go on
    FAILED = 1 << 23  # PARKING, once: the driver has failed or hangs in a step, as the text says
    SURVEY = 1 << 26  # OK to PLACE: ask again, with what the driver says of the process's cards
    NUMBERS = 1 << 27  # OK to PLACE: write the UUIDs as numbers
    TRANSLATED = 1 << 28  # OK to PLACE: the UUIDs stand for numbers that the program may want to read back


_FOUND = (  # by the process itself
    "gpus",  # how many GPUs it sees
    "ranked",  # 1 in a rank of a distributed launch
    "resume",
    "many_claims",  # 1 if several of its variables start with `claims.VARIABLE_PREFIX`
    "too_long",  # 1 if a variable was left out for lack of room
)
# Variables go as typed: only the broker parses them. One that is not set is absent.
_FORWARDED = {
    f"asked_{name}" if name in _FOUND else name: option.variable
    for name, option in options.given_in(options.VARIABLE).items()
} | IDENTITY
HELLO_VARIABLES = tuple(_FORWARDED)
HELLO_NAMES = tuple(_FORWARDED.values())  # of those variables in the environment
HELLO_KEYS = (*HELLO_VARIABLES, *_FOUND)


class Frame(ctypes.Structure):
    _fields_ = (
        ("version", c_uint16),
        ("kind", c_uint16),
        ("id", c_uint32),
        ("flags", c_uint32),
        ("row", c_uint32),
        ("size", c_uint64),
        ("count", c_uint64),
        ("slab", c_uint64),
        ("gpu", c_uint8 * 16),  # the UUID
        ("blob", c_uint8 * 64),
    )


class Share(ctypes.Structure):
    """The job's standing on one GPU, written by the broker.

    total = limit
    free  = max(0, reach - fixed - sum(min(used, granted) - min(idle, used, granted) for the GPU's rows))

    `free` is then rounded down to whole 2 MiB pages, as the driver rounds a block up.
    """

    _fields_ = (
        ("limit", c_uint64),
        ("reach", c_uint64),  # the request, and as much above it as could be borrowed now
        ("fixed", c_uint64),  # charged outside the rows: contexts, modules, silent and dead processes
        ("request", c_uint64),  # 0 if it is the limit
    )


class Row(ctypes.Structure):
    """One process on one GPU. Two whole cache lines, so that siblings never share one.

    It is zeroed when given out, and goes to no other process while this one lives.
    """

    _fields_ = (
        # Written by the broker.
        ("granted", c_uint64),
        ("share", c_uint64),  # 1 + the index in `Page.shares`; 0 in a row that is not in use
        # Written by the process.
        ("used", c_uint64),
        ("peak", c_uint64),  # the highest `used` that was within its grant
        ("changes", c_uint64),  # moves with `used`: an NVML figure holds only if it stood still meanwhile
        ("pooled", c_uint64),  # of `used`: slabs
        ("stranded", c_uint64),  # of `pooled`: unused bytes in slabs that are partly used
        ("idle", c_uint64),  # of `used`: empty slabs, which count as free
        ("unseen", c_uint64),  # of `used`: what NVML leaves out of the process's figure (managed memory)
        # In a row of buffers, what the process made itself and its shim takes for an import. In any other:
        ("imported", c_uint64),  # others' memory mapped here, which NVML may add to that figure
        ("cached", c_uint64),  # of `used`: the program's pools and graph memory; a TRIM may shrink it
        ("spare", c_uint64 * 3),
        # Written by the broker, for NVML's list of processes. The first release leaves both 0.
        ("pid", c_uint64),  # as the process itself knows it, which in a container is not as the broker does
        ("fixed", c_uint64),  # its part of `Share.fixed`
    )


class Page(ctypes.Structure):
    """A sealed, sparse memfd: rows that were never used cost nothing."""

    _fields_ = (
        ("row_count", c_uint64),  # no row at or past this index is in use
        ("spare", c_uint64 * 15),
        ("shares", Share * MAX_GPUS),
        ("rows", Row * MAX_ROWS),
    )

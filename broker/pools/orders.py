"""What a holder is told and what it answers: one answer to each order, in order, on a SEQPACKET socket."""

import array
import socket

import msgspec

MAX_MESSAGE_BYTES = 4096


class Prepare(msgspec.Struct, tag=True):
    """Starts the driver, which takes nothing of the card."""


class OpenContext(msgspec.Struct, tag=True):
    pass


class Export(msgspec.Struct, tag=True):
    """Answered with a descriptor: of a pool, or with `vmm` of a cuMemCreate handle."""

    slab: int
    size_bytes: int
    vmm: bool = False


class ExportAgain(msgspec.Struct, tag=True):
    """Answered as `Export` was. The broker keeps no descriptor, since each pins the memory."""

    slab: int


class Destroy(msgspec.Struct, tag=True):
    slab: int


class SetBallast(msgspec.Struct, tag=True):
    job: str
    size_bytes: int
    is_whole: bool = False  # in one piece, which is quicker, and takes nothing if it does not fit


class Share(msgspec.Struct, tag=True):
    """Answered with the descriptor of a cuMemCreate handle. It needs no context, and is not zeroed."""

    buffer: str
    size_bytes: int


class Unshare(msgspec.Struct, tag=True):
    buffer: str


class SelfTest(msgspec.Struct, tag=True):
    """Answered with a `Verdict` in `data`. It forks, so it must come before any other order."""

    gpu: str
    slab_bytes: int


# The self-test's orders.


class Import(msgspec.Struct, tag=True):
    """Sent with the pool's descriptor."""

    slab: int
    blob: bytes


class Write(msgspec.Struct, tag=True):
    slab: int
    offset: int
    data: bytes


class Read(msgspec.Struct, tag=True):
    slab: int
    offset: int
    size_bytes: int


class Fork(msgspec.Struct, tag=True):
    """Makes a child that keeps what a job's forked worker would, until its parent ends."""


Order = (Prepare | OpenContext | Export | ExportAgain | Destroy | SetBallast | Share | Unshare) | (
    SelfTest | Import | Write | Read | Fork
)


class Answer(msgspec.Struct):
    error: str | None = None
    out_of_memory: bool = False
    data: bytes = b""
    ballast_bytes: int = 0  # what the job of a `SetBallast` has now, even after an error


class Verdict(msgspec.Struct, frozen=True):
    """What the self-test found."""

    failure: str | None = None
    certain: bool = True  # false if a busy card could have caused the failure
    slab_bytes: int = 0  # the largest slab that was tried
    context_bytes: int | None = None
    # Whether NVML's figure for an importer includes a slab: while the exporter lives, and afterwards.
    charges_importer: bool | None = None
    charges_survivor: bool | None = None


def send(channel: socket.socket, message: msgspec.Struct, fd: int = -1) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))] if fd >= 0 else []
    channel.sendmsg([msgspec.msgpack.encode(message)], rights, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[bytes, int]:
    """The message, empty if the other end has gone, and its descriptor or -1."""
    try:
        data, fds, _, _ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, 1)
    except ConnectionError:
        return b"", -1
    return data, fds[0] if fds else -1

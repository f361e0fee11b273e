"""The holder: a child of the broker that owns slabs, ballast or shared buffers on one GPU.

It has one thread, because the driver's pool export, import and destroy crash when they overlap. It
ends with its broker; a slab then lives on in its importer, which the self-test has checked.
"""

import os
import socket
from collections.abc import Callable
from typing import assert_never

import msgspec

from gpuquota import pins
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.driver import Device, DriverError, Memory

_BALLAST_PIECE_BYTES = 128 << 20  # at most this much lies free for a moment when the ballast shrinks
_BALLAST_UNIT_BYTES = 2 << 20


class Holder:
    def __init__(self, channel: socket.socket, test: Callable[[str, int], orders.Verdict]) -> None:
        self._channel = channel
        self._test = test
        self._device: Device | None = None
        self._slabs: dict[int, Memory] = {}
        self._shared: dict[str, Memory] = {}
        self._ballast: dict[str, list[tuple[int, Memory]]] = {}

    def serve(self) -> None:
        decoder = msgspec.msgpack.Decoder(orders.Order)
        while True:
            data, fd_in = orders.receive(self._channel)
            if not data:
                return
            order, answer, fd_out = decoder.decode(data), orders.Answer(), -1
            try:
                answer.data, fd_out = self._obey(order, fd_in)
            except DriverError as error:
                answer.error, answer.out_of_memory = str(error), error.out_of_memory
            if isinstance(order, orders.SetBallast):
                answer.ballast_bytes = sum(size for size, _ in self._ballast.get(order.job, ()))
            try:
                orders.send(self._channel, answer, fd_out)
            except ConnectionError:
                return
            if fd_out >= 0:
                os.close(fd_out)

    def _obey(self, order: orders.Order, fd: int) -> tuple[bytes, int]:
        if isinstance(order, orders.SelfTest):
            return msgspec.json.encode(self._test(order.gpu, order.slab_bytes)), -1
        device = self._device = self._device or Device()
        match order:
            case orders.Prepare():
                pass
            case orders.OpenContext():
                device.open_context()
            case orders.Export(slab, size_bytes, vmm):
                memory = (
                    device.create_handle(size_bytes, exported=True, zeroed=True)
                    if vmm
                    else device.export_slab(size_bytes)
                )
                self._slabs[slab] = memory
                return memory.blob, memory.fd
            case orders.ExportAgain(slab):
                return self._slabs[slab].blob, self._slabs[slab].export()
            case orders.Destroy(slab):
                if slab in self._slabs:
                    self._slabs.pop(slab).undo.close()
            case orders.SetBallast(job, size_bytes, is_whole):
                self._set_ballast(device, job, size_bytes - size_bytes % _BALLAST_UNIT_BYTES, is_whole)
            case orders.Share(buffer, size_bytes):
                self._shared[buffer] = device.create_handle(size_bytes, exported=True)
                return b"", self._shared[buffer].fd
            case orders.Unshare(buffer):
                if buffer in self._shared:
                    self._shared.pop(buffer).undo.close()
            case orders.Import(slab, blob):
                try:
                    self._slabs[slab] = device.import_slab(fd, blob)
                finally:
                    os.close(fd)
            case orders.Write(slab, offset, data):
                device.write(self._slabs[slab].pointer + offset, data)
            case orders.Read(slab, offset, size_bytes):
                return device.read(self._slabs[slab].pointer + offset, size_bytes), -1
            case orders.Fork():
                self._fork()
            case _:
                assert_never(order)
        return b"", -1

    def _set_ballast(self, device: Device, job: str, size_bytes: int, is_whole: bool) -> None:
        pieces = self._ballast.setdefault(job, [])
        held_bytes = sum(size for size, _ in pieces)
        while held_bytes > size_bytes:
            piece_bytes, memory = pieces.pop()
            held_bytes -= piece_bytes
            memory.undo.close()
        while held_bytes < size_bytes:
            piece_bytes = min(size_bytes - held_bytes, size_bytes if is_whole else _BALLAST_PIECE_BYTES)
            pieces.append((piece_bytes, device.create_handle(piece_bytes, exported=False)))
            held_bytes += piece_bytes
        if not pieces:
            del self._ballast[job]

    def _fork(self) -> None:
        reader, _writer = os.pipe()
        if os.fork() == 0:
            pins.drop_in_child()
            self._channel.close()
            os.close(_writer)
            os.read(reader, 1)
            os._exit(0)
        os.close(reader)

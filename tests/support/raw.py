"""Clients that speak the broker's protocols by hand, to send what the shim and the command never would."""

import ctypes
import itertools
import json
import mmap
import os
import socket
import uuid
from typing import NamedTuple

import psutil
import zmq

from gpuquota.quota import wire
from gpuquota.quota.wire import Kind

FRAME_BYTES = ctypes.sizeof(wire.Frame)
PATIENCE_SECONDS = 60


class Reply(NamedTuple):
    frame: wire.Frame
    text: str
    has_fd: bool

    @property
    def kind(self):
        return Kind(self.frame.kind)


class RawShim:
    """A connection of the calling process to the SEQPACKET socket. It makes no CUDA call."""

    def __init__(self, folder, gpu=None):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE_SECONDS)
        self.socket.connect(f"{folder}/{wire.SOCKET_NAME}")
        self.gpu = tuple(uuid.UUID(gpu.removeprefix("GPU-")).bytes) if gpu else ()
        self.page = None
        self._ids = itertools.count(1)

    def send(self, kind, text=b"", **fields):
        fields = {"version": wire.VERSION, "id": next(self._ids), "gpu": self.gpu} | fields
        self.socket.send(bytes(wire.Frame(kind=kind, **fields)) + text)

    def receive(self):
        """The next answer, or None if the broker has hung up."""
        while True:
            try:
                data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 1)
            except ConnectionResetError:
                return None
            if not data:
                return None
            for fd in fds:
                self.page = self.page or wire.Page.from_buffer(mmap.mmap(fd, ctypes.sizeof(wire.Page)))
                os.close(fd)
            reply = Reply(wire.Frame.from_buffer_copy(data), data[FRAME_BYTES:].decode(), bool(fds))
            if reply.kind in (Kind.OK, Kind.DENIED, Kind.REFUSED):
                return reply

    def ask(self, kind, text=b"", **fields):
        self.send(kind, text, **fields)
        return self.receive()

    def hello(self, pid=None, **entries):
        entries = {"gpus": 1, "job": os.urandom(8).hex()} | entries
        text = "".join(f"{key}={value}\0" for key, value in entries.items())
        return self.ask(Kind.HELLO, text.encode(), count=pid or os.getpid())

    def join(self, **entries):
        """Says HELLO and opens the GPU. Its row is then `self.row`."""
        reply = self.hello(**entries)
        assert reply.kind == Kind.OK, reply.text
        reply = self.ask(Kind.OPEN)
        assert reply.kind == Kind.OK, reply.text
        self.row = self.page.rows[reply.frame.row]
        return self

    def charge(self, size):
        self.row.used += size
        reply = self.ask(Kind.CREDIT, size=self.row.used, count=size)
        if reply.kind != Kind.OK:
            self.row.used -= size
        return reply

    def close(self):
        self.socket.close()


class RawControl:
    def __init__(self, folder, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in ({"linger": 0, "rcvtimeo": 1000 * PATIENCE_SECONDS} | options).items():
            setattr(self.socket, name, value)
        self.socket.connect(f"ipc://{folder}/control.sock")

    def send(self, kind, version=1, request_id=1, **fields):
        body = {"type": kind, **fields}
        self.socket.send_json({"id": request_id, "version": version, "pid": os.getpid(), "body": body})

    def receive(self):
        while (reply := json.loads(self.socket.recv()))["id"] < 0:
            pass
        return reply["body"]

    def ask(self, kind, **fields):
        self.send(kind, **fields)
        return self.receive()

    def close(self):
        self.socket.close()


def folder_of(box):
    return box.machine.env["GPUQUOTA_DIR"]


def raw_shim(box):
    shim = RawShim(folder_of(box), box.machine.uuid(0))
    box.on_close(shim.close)
    return shim


def raw_control(box, **options):
    control = RawControl(folder_of(box), **options)
    box.on_close(control.close)
    return control


def status(box):
    """As `box.status()`, for a test that polls: it starts no process."""
    control = RawControl(folder_of(box))
    try:
        return control.ask("getstatus")["status"]
    finally:
        control.close()


def used_by_name(box):
    """What the ledger charges each job, over all GPUs."""
    return {job["name"]: sum(gpu["used_bytes"] for gpu in job["gpus"]) for job in status(box)["jobs"]}


def holders(broker_pid):
    return list(filter(is_alive, psutil.Process(broker_pid).children()))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""Version 1 of the wire format, as kept in wire-v1.json. Running jobs speak it to later brokers."""

import ctypes
import json
import os
import socket
from pathlib import Path

import pytest

from gpuquota.quota import wire
from support import SUCCESS, GiB

KEPT = json.loads(Path(__file__).with_name("wire-v1.json").read_text())


def test_version_1_has_only_been_added_to():
    assert wire.VERSION == 1, "keep the fixture, and test that the new broker serves or refuses version 1"
    assert {name: getattr(wire, name) for name in KEPT["constants"]} == KEPT["constants"]
    assert set(KEPT["hello_keys"]) <= set(wire.HELLO_KEYS)
    for name, members in KEPT["numbers"].items():
        assert {member: getattr(wire, name)[member] for member in members} == members
    for name, layout in KEPT["layouts"].items():
        structure = getattr(wire, name)
        fields = {field: getattr(structure, field) for field in layout["fields"]}
        assert {field: [found.offset, found.size] for field, found in fields.items()} == layout["fields"]
        assert ctypes.sizeof(structure) == layout["bytes"]


@pytest.fixture
def greeted(box, start):
    """A job in cuInit, the connection that it has made to the test, and its first message."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(box.folder / "shim.sock"))
        listener.listen()
        listener.settimeout(60)
        job = start(limit="3 GiB", name="a=b", dir=box.folder, context=False, WORLD_SIZE="2")
        job.send("call", "cuInit", 0)
        connection, _ = listener.accept()
    with connection:
        connection.settimeout(60)
        yield job, connection, connection.recv(65536)


def frame(name):
    return bytes.fromhex(KEPT["frames"][name]).ljust(120, b"\0")


@pytest.mark.simulated
def test_shim_speaks_the_kept_bytes(box, greeted):
    job, connection, hello = greeted
    assert hello[:120] == frame("hello")[:24] + job.pid.to_bytes(8, "little") + frame("hello")[32:]
    assert {b"limit=3 GiB", b"name=a=b", b"gpus=1", b"ranked=1"} <= set(hello[120:].split(b"\0"))
    page = os.memfd_create("page")
    os.ftruncate(page, KEPT["layouts"]["Page"]["bytes"])
    for offset, data in KEPT["page"].items():
        os.pwrite(page, bytes.fromhex(data), int(offset))
    socket.send_fds(connection, [frame("welcome") + b"key"], [page])
    os.close(page)
    assert job.receive() == SUCCESS

    job.send("get", "cuDeviceTotalMem_v2", 0)
    gpu = bytes.fromhex(box.machine.uuid(0)[4:].replace("-", ""))
    assert connection.recv(65536) == frame("open")[:40] + gpu + bytes(64)
    connection.send(frame("opened"))
    assert job.receive() == 3 * GiB


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"\2\0\x40\0", "version 2"),
        (b"\2\0\x42\0".ljust(120, b"\0") + b"gpuquota: too \x1b[2Jold", "gpuquota: too ?[2Jold\n"),
        (frame("welcome"), "credit page"),
    ],
    ids=["another version", "its refusal", "no page"],
)
def test_answer_that_cannot_be_used_is_a_clear_refusal(greeted, reply, words):
    job, connection, _ = greeted
    connection.send(reply)
    assert job.receive() != SUCCESS
    assert words in job.stderr

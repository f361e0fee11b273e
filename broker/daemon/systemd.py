"""Tells a service manager how the broker is doing, by the protocol of sd_notify."""

import contextlib
import os
import socket


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if address.startswith(("/", "@")):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            target = "\0" + address[1:] if address[0] == "@" else address
            manager.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, target)

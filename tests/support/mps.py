"""What a machine shows of an MPS control daemon."""

import socket


def control_socket(box):
    """Listens in `box.folder`, as the daemon does in its pipe folder. Closing it leaves the file behind."""
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    box.on_close(control.close)
    control.bind(str(box.folder / "control"))
    control.listen()
    return control

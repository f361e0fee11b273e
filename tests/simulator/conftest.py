"""The simulator's own tests. They use no limit and no broker: only cuda-python and pynvml on the cards."""

from pathlib import Path

import pytest

CLIENT = Path(__file__).with_name("client.py").read_text()


@pytest.fixture
def client(box):
    """Starts a puppet that also has the functions of client.py."""

    def start(context=True, **keywords):
        puppet = box.puppet(context=context, **keywords)
        puppet.execute(CLIENT)
        return puppet

    return start


@pytest.fixture
def hand_over(box):
    """Sends a descriptor from one puppet to another, closes the first's, and returns the second's number."""

    def send(sender, descriptor, receiver):
        path = box.socket_path()
        receiver.listen_for_descriptor(path)
        sender.send_descriptor(path, descriptor)
        return receiver.receive_descriptor()

    return send

import pytest

from support.queue import Queue


@pytest.fixture
def queue(box):
    return Queue(box)

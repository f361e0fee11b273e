import pytest

from support.submitted import Queue


@pytest.fixture
def queue(box):
    return Queue(box)

"""The CUDA build of PyTorch, as a puppet. Importing it takes seconds, so a test asks much of each."""

from pathlib import Path

import pytest


@pytest.fixture
def torch_job(box):
    """Starts a puppet that has the functions of torch_calls.py. It has not touched CUDA yet."""

    def start(**variables):
        job = box.puppet(context=False, **variables)
        job.execute(
            "sys.path.insert(0, folder); from torch_calls import *", folder=str(Path(__file__).parent)
        )
        return job

    return start

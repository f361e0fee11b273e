"""What takes long to make is made once, for all of pytest's workers."""

import fcntl
import shutil

import pytest


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """`once(name, make)` returns a folder that `make(folder)` has made. Those of one `turn` take turns."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def made(name, make, turn=None):
        folder, done = base / name, base / f"{name}.done"
        with open(base / f"{turn or name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                make(folder)
                done.touch()
        return folder

    return made

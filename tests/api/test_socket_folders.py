"""The broker and the API reach the same sockets, whatever their folder is called."""

import os

import pytest

from support import GiB, wait_until

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    "name",
    ["a long name " * 12, "é" * 50, os.fsdecode(b"caf\xe9")],
    ids=["long", "long only in bytes", "not UTF-8"],
)
def test_job_is_served_in_a_folder_whose_name_is_no_socket_address(box, program, name):
    folder = box.folder / name
    folder.mkdir()
    broker = box.start("gpuquota", "serve", dir=folder)
    wait_until(lambda: "serving" in broker.stderr_text or broker.poll() is not None)
    assert broker.poll() is None, broker.stderr_text
    owner = program(dir=folder)
    owner.execute("job = client.reserve('2GiB', allocator='direct'); buffer = job.allocate('1GiB')")
    assert owner.evaluate("job.usage().used_bytes, client.status().broker.pid") == (GiB, broker.pid)

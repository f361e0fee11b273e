"""A claim's own socket folder, with no Kubernetes around it."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from gpuquota.quota import claims
from support import OUT_OF_MEMORY, GiB, MiB, raw, wait_until
from support.puppet import PROGRAM, Puppet

UID = "6f1c2a90-0000-4000-8000-000000000001"
# What CDI does for a container.
MOUNT = 'mount -t tmpfs none /run && mkdir /run/gpuquota && mount --bind "$0" /run/gpuquota && exec "$@"'


def claim(box, uid=UID, **fields):
    limits = {box.machine.uuid(0): 2 * GiB}
    reply = raw.raw_control(box).ask(
        "claim", uid=uid, namespace="team", name="gpu", pod="train", limits=limits, **fields
    )
    assert reply["type"] == "reserved", reply
    folder = Path(raw.folder_of(box), "claims", uid)
    return {
        "dir": str(folder),
        "job": uid,
        "limit": "2GiB",
        "job_limit": "2GiB",
        f"{claims.VARIABLE_PREFIX}A": "1",
    }


def test_whoever_comes_through_a_claims_folder_is_that_claim_and_no_admin(box):
    box.serve()
    pod = claim(box)
    outside = box.puppet(limit="1GiB", name="outside")
    first, second = box.puppet(**pod), box.puppet(**pod | {"limit": "8GiB"})
    first.alloc(GiB)
    assert second.mem_info()[1] == 2 * GiB and second.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert 'job "team/train" was refused' in second.stderr

    shown = box.gpuquota("status", **pod).stdout
    assert "team/train" in shown and "outside" not in shown
    for command in (
        ("stop", box.job("outside")["id"]),
        ("history",),
        ("doctor",),
        ("run", "--limit", "1GiB", "true"),
    ):
        assert "cannot be done in a pod" in box.gpuquota(*command, check=False, **pod).stderr
    outside.alloc(2 * MiB)
    assert Path(pod["dir"]).parent.stat().st_mode & 0o777 == 0o700

    both = box.puppet(context=False, **pod, GPUQUOTA_CLAIM_OTHER="1")
    assert both.try_open() != 0 and "several claims" in both.stderr


def test_process_that_starts_while_the_broker_restarts_waits_and_is_capped(box):
    broker = box.serve()
    pod = claim(box)
    inode = os.stat(pod["dir"]).st_ino
    broker.end()
    late = box.puppet(context=False, **pod)
    late.send("open_context")
    wait_until(lambda: "no broker" in late.stderr, "it says that it waits")
    box.serve()
    late.receive()
    late.alloc(GiB)
    assert late.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert os.stat(pod["dir"]).st_ino == inode


def test_claims_that_have_gone_leave_no_folder_and_no_descriptor(box):
    broker, control = psutil.Process(box.serve().pid), raw.raw_control(box)
    control.ask("getstatus")
    before = broker.num_fds()
    for uid in (f"claim{number}" for number in range(40)):
        limits = {box.machine.uuid(0): GiB}
        assert control.ask("claim", uid=uid, namespace="a", name="b", pod="c", limits=limits)["job"]
        inside = raw.RawControl(f"{raw.folder_of(box)}/claims/{uid}")
        assert inside.ask("getusage")["job"]["name"] == "a/c"
        assert control.ask("unclaim", uid=uid) == {"type": "done"}
        inside.close()
    assert not os.listdir(f"{raw.folder_of(box)}/claims")
    wait_until(lambda: broker.num_fds() <= before, "the descriptors are closed")


@pytest.mark.simulated
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_process_with_no_shim_is_charged_to_the_claim_whose_folder_it_has_mounted(box):
    box.serve()
    folder = claim(box)["dir"]
    command = ("unshare", "--mount", "sh", "-c", MOUNT, folder, sys.executable, PROGRAM)
    shimless = Puppet(box, lambda address: box.start(*command, address))
    shimless.open_context()
    shimless.alloc(GiB)
    expected = {"team/train": GiB + box.context_bytes}
    wait_until(lambda: raw.used_by_name(box) == expected, "it is charged")

"""Whether the host can take a parked job, on machines that are laid out in a folder as Linux shows them."""

import os
from pathlib import Path

import pytest

from gpuquota.broker.parking import host
from support import GiB

V2 = "30 20 0:9 {root} {folder} rw - cgroup2 cgroup2 rw\n"
V1 = "31 20 0:8 {root} {folder} rw shared:4 - cgroup cgroup rw,memory\n"


class Host:
    def __init__(self, folder):
        self.proc, self.cgroups = folder / "proc", folder / "control groups"
        self.mount(V2)
        self.memory()

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(text))

    def mount(self, line, root="/"):
        folder = str(self.cgroups).replace(" ", r"\040")
        self.write(self.proc / "self/mountinfo", line.format(root=root, folder=folder))

    def memory(self, **sizes):
        usual = {"MemTotal": 100, "MemFree": 1, "MemAvailable": 90, "CommitLimit": 50, "Committed_AS": 45}
        lines = (f"{name}:   {size << 20} kB\n" for name, size in (usual | sizes).items())
        self.write(self.proc / "meminfo", "".join(lines))

    def process(self, pid, cgroup="0::/"):
        self.write(self.proc / f"{pid}/cgroup", f"{cgroup}\n")
        self.write(self.proc / f"{pid}/limits", "Max address space   unlimited   unlimited   bytes\n")

    def cgroup(self, path, **files):
        for name, text in files.items():
            self.write(self.cgroups / path / f"memory.{name}", f"{text}\n")

    def problem(self, images, others=None, coming_bytes=0):
        return host.problem(images, others or {}, coming_bytes, self.proc)


@pytest.fixture
def machine(tmp_path):
    return Host(tmp_path)


def test_this_machine_can_take_a_byte_and_not_a_petabyte():
    assert host.problem({os.getpid(): 1}, {}, 0) is None
    assert "left, and it needs" in host.problem({os.getpid(): 1 << 50}, {}, 0)


def test_host_keeps_a_reserve_and_what_other_jobs_are_moving(machine):
    machine.process(7)
    machine.memory(MemAvailable=12)
    assert machine.problem({7: 8 * GiB}) is None
    assert machine.problem({7: 8 * GiB}, {}, 3 * GiB) == "host memory has 7.0 GiB left, and it needs 8.1 GiB"


def test_commit_limit_counts_only_where_it_is_enforced(machine):
    machine.process(7)
    machine.write(machine.proc / "sys/vm/overcommit_memory", "0\n")
    assert machine.problem({7: 8 * GiB}) is None
    machine.write(machine.proc / "sys/vm/overcommit_memory", "2\n")
    assert "overcommit_memory is 2) has 3.0 GiB left" in machine.problem({7: 8 * GiB})


@pytest.mark.parametrize("limit", ["max", "high"])
def test_limit_of_a_cgroup_above_counts_and_its_cache_does_not(machine, limit):
    machine.process(7, "0::/pod/container")
    machine.cgroup("pod/container", max="max", high="max", current=GiB)
    stat = f"anon 1\nshmem {GiB}\nfile {4 * GiB}\nactive_file {GiB}\ninactive_file {2 * GiB}"
    machine.cgroup("pod", current=9 * GiB, stat=stat, **{limit: 10 * GiB})
    assert machine.problem({7: 3 * GiB}) is None
    assert machine.problem({7: 8 * GiB}) == "its memory cgroup has 4.0 GiB left, and it needs 8.1 GiB"


def test_processes_and_jobs_add_up_only_in_a_cgroup_that_they_share(machine):
    for pid, name in {7: "a", 8: "a", 9: "b"}.items():
        machine.process(pid, f"0::/{name}")
        machine.cgroup(name, max=5 * GiB, current=0)
    assert machine.problem({7: 3 * GiB, 9: 3 * GiB}) is None
    assert machine.problem({7: 3 * GiB}, {9: 3 * GiB, 10: GiB}) is None
    assert "has 5.0 GiB left" in machine.problem({7: 3 * GiB, 8: 3 * GiB})
    assert "has 2.0 GiB left" in machine.problem({7: 3 * GiB}, {8: 3 * GiB})


def test_container_under_cgroup_v1_knows_its_own_limit_and_those_above(machine):
    machine.mount(V1, root="/docker/one")
    machine.process(7, "5:cpu:/\n4:memory:/docker/one\n0::/")
    stat = f"inactive_file 0\ntotal_inactive_file {GiB}\nhierarchical_memory_limit {6 * GiB}"
    machine.cgroup(".", limit_in_bytes=2**63 - 4096, usage_in_bytes=3 * GiB, stat=stat)
    assert "its memory cgroup has 4.0 GiB left" in machine.problem({7: 4 * GiB})


def test_limits_that_cannot_be_seen_are_a_reason_too(machine):
    machine.process(7, "0::/../other")
    assert "outside the broker's container" in machine.problem({7: GiB})
    assert f"cannot be read ({Path(machine.proc, '8/limits')}: No such" in machine.problem({8: GiB})

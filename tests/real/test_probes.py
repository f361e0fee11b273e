"""Runs the probes on a real card, and shows on simulated ones that each can tell the answers apart."""

import os

import pytest

from real.findings import record
from real.probes import PROBES, SLAB_BYTES
from support import MiB


@pytest.mark.real
@pytest.mark.timeout(45)
@pytest.mark.parametrize("name", PROBES)
def test_probe_gets_an_answer(box, name):
    record("probes.json", name, {"question": PROBES[name].__doc__, "answer": None})  # should it fail
    answer = PROBES[name](box)
    record("probes.json", name, {"question": PROBES[name].__doc__, "answer": answer})
    assert answer


def is_one_plain_duplicate(kept):
    return [(about["same_open_file"], about["closes_on_exec"]) for about in kept] == [(True, False)]


def case(name, expected, **switches):
    """`expected` maps a dotted path in the probe's answer to its value, or to a test of it."""
    label = "-".join([name, *(f"{switch}={value}" for switch, value in switches.items())])
    return pytest.param(name, expected, id=label, marks=pytest.mark.machine(switches=switches))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        case("card", {"name": lambda name: "Simulated" in name, "total_bytes": 16384 * MiB}),
        case(
            "kept_descriptor",
            {"kept": is_one_plain_duplicate, "kept_after_destroy": [], "no_child.returned": True}
            | {"forked.kept_bytes": SLAB_BYTES, "forked.returned_after_its_end": True}
            | {"executed.kept_bytes": SLAB_BYTES, "executed.returned_after_its_end": True}
            | {"marking": "ok", "forked_and_closed.returned": True},
            import_keeps_descriptor=True,
        ),
        case(
            "kept_descriptor",
            {"kept": [], "forked.returned": True, "executed.returned": True},
            import_keeps_descriptor=False,
        ),
        case(
            "kept_descriptor",
            {"kept": [], "no_child.returned": True, "forked_and_closed.returned": False},
            import_keeps_descriptor=False,
            free_under_fork_releases=False,
        ),
        case("exporter_death", {"data_intact": True, "write": "ok", "memory.returned": True}),
        case("exporter_death", {"data_intact": False}, importer_survives_exporter=False),
        case(
            "release",
            {"finished.returned": True, "killed.returned": True}
            | {"descriptor_open.kept_bytes": SLAB_BYTES, "live.kept_bytes": SLAB_BYTES},
        ),
        case(
            "release", {"finished.returned": True, "killed.returned": False}, killed_importer_releases=False
        ),
        case("pool_footprint", {"pools": lambda count: count > 50}),
        case("pool_footprint", {"stopped_by": "CUDA_ERROR_OUT_OF_MEMORY"}, address_space_bytes=200 << 30),
        case("large_import", {"4096MiB": "ok", "4128MiB": lambda seen: seen != "ok", "6144MiB": "crashed"}),
        case("large_import", {"4128MiB": "ok", "6144MiB": "ok"}, large_import="works"),
        case("pool_times", {"1024MiB_median_ms.import": lambda milliseconds: milliseconds > 0}),
        case(
            "pool_times", {"neighbours_longest_launch_ms.quiet": lambda longest: longest > 0}, kernels="skip"
        ),
        case(
            "attribution",
            {"pool.exporter_bytes": SLAB_BYTES, "pool.importer_bytes": 0}
            | {"vmm.importer_bytes_after_death": SLAB_BYTES},
        ),
        case(
            "attribution",
            {"pool.exporter_bytes": 0, "pool.importer_bytes": SLAB_BYTES},
            nvml_charges="importer",
        ),
        case("attribution", {"not_run": bool}, nvml_process_bytes="unavailable"),
        case(
            "pool_sizing",
            {"chunk_bytes": 32 * MiB, "trim_gives_back": False, "max_size_bounds_the_sum": True},
        ),
        case("pool_sizing", {"chunk_bytes": 2 * MiB}, pool_chunk_bytes=2 * MiB),
        case(
            "imported_pointers",
            {"address_range": {"offset": 0, "bytes": SLAB_BYTES}, "ipc_handle": "CUDA_ERROR_INVALID_VALUE"}
            | {"captured_memset": "ok", "import_during_relaxed_capture.capture_survives": True},
        ),
        case("contexts", {"card_bytes": 414 * MiB, "nvml_process_bytes": 414 * MiB}, context_bytes=414 * MiB),
        case("boundaries", {"uids": "ok" if os.geteuid() == 0 else {"not_run": "it needs root"}}),
        case("hygiene", {"fresh_slab_is_zero": True, "descriptor_closes_on_exec": True}),
        case(
            "hygiene",
            {"fresh_slab_is_zero": False, "descriptor_closes_on_exec": False},
            fresh_memory="garbage",
            exported_fd_cloexec=False,
        ),
    ],
)
def test_probe_finds_what_the_simulated_driver_is_set_to_do(box, name, expected):
    answer = PROBES[name](box)
    record("probes.json", name, answer)
    assert_found(answer, expected)


def assert_found(answer, expected):
    for path, right in expected.items():
        found = answer
        for key in path.split("."):
            found = found[key]
        assert right(found) if callable(right) else found == right, f"{path} in {answer}"

"""What can be changed about a simulated machine. Run as a script, it writes the same list as a C header."""

import re
import sys
from typing import NamedTuple

MIB = 1 << 20

Value = bool | int | str


class Switch(NamedTuple):
    default: Value
    meaning: str
    choices: tuple[str, ...] = ()
    is_per_card: bool = False


def _choice(meaning: str, *choices: str) -> Switch:
    """The first choice is the default."""
    return Switch(choices[0], meaning, choices)


def _per_card(meaning: str) -> Switch:
    """On or off for all cards, or on for some: `gpu0`, `gpu0+gpu2`."""
    return Switch(False, meaning, is_per_card=True)


def _fate(what: str) -> Switch:
    meaning = f"A checkpoint {what}: works and the restore gives 1, gives 801, or is restored"
    return _choice(meaning, "lost", "refused", "survives")


SWITCHES: dict[str, Switch] = {
    "driver": _choice(
        "Which libcuda new processes find: all of it, one with no checkpoint calls, one with no "
        "stream-ordered calls, CUDA 11.1's, or none",
        *("current", "no_checkpoint", "no_async", "cuda11", "none"),
    ),
    "nvml": Switch(True, "New processes find libnvidia-ml"),
    "loader": _choice(
        "New processes find thin loaders, as on WSL, which open libcuda and NVML as they load or at init",
        *("none", "at_load", "at_init"),
    ),
    "loader_resolver": _choice(
        "What a loader's resolver hands out: its exports, the inner driver's, or stubs that have no name",
        *("loader", "inner", "unnamed"),
    ),
    "loader_scope": _choice("The scope in which a loader opens its inner library", "local", "global"),
    "lost_gpu": Switch(-1, "The index of a card that has fallen off the bus"),
    "cuda_order": _choice("CUDA's order of the cards, against NVML's", "same", "reversed"),
    "peer_access": Switch(True, "The cards can reach each other"),
    "reentrant_init": Switch(False, "cuInit looks itself up with dlsym and calls the answer once"),
    "reset_context_has_device": Switch(False, "cuCtxGetDevice answers for a primary context that was reset"),
    "context_bytes": Switch(256 * MIB, "The cost of a context"),
    "green_context_bytes": Switch(4 * MIB, "The cost of a green context, beside the primary one"),
    "reserved_bytes": Switch(0, "What the driver keeps of each card"),
    "module_bytes": Switch(8 * MIB, "The cost of a module, or of a library in one context"),
    "function_bytes": Switch(0, "The cost of the first look-up of a function"),
    "graph_exec_bytes": Switch(0, "The cost of an instantiated graph"),
    "launch_stack_bytes": Switch(0, "The stack per thread that a launch grows its context to"),
    "kernels": _choice("A launch fails with a message, or succeeds and computes nothing", "fail", "skip"),
    "host_functions": _choice(
        "A host function runs once a driver call waits for it, or by itself, as JAX and TensorFlow need",
        *("waited", "prompt"),
    ),
    "fresh_memory": _choice("What new device memory holds: zeros, or 0xA5 in every byte", "zero", "garbage"),
    "pool_ipc": _choice(
        "Pools can be shared; or the card claims so but refuses to make one, as on WSL; or it says no",
        *("works", "refused", "absent"),
    ),
    "pool_chunk_bytes": Switch(32 * MIB, "The step in which a new pool takes memory from the card"),
    "large_import": _choice("Importing a pointer that spans over 128 chunks", "breaks", "works"),
    "import_window": _choice(
        "The address space of an imported pool: twice the card, or its size", "card", "pool"
    ),
    "address_space_bytes": Switch(128 << 40, "The address space that a process has for pools"),
    "importer_survives_exporter": Switch(True, "Imported pool memory outlives its exporter"),
    "killed_importer_releases": Switch(True, "If off, a killed importer pins a pool until the exporter ends"),
    "free_under_fork_releases": Switch(True, "If off, an import held at a fork stays until both sides end"),
    "import_keeps_descriptor": Switch(
        True, "An imported pool keeps a duplicate of its descriptor, which forks and programs inherit"
    ),
    "exported_fd_cloexec": Switch(True, "Exported descriptors are closed by exec"),
    "nvml_charges": _choice("Whom NVML charges for shared memory", "owner", "importer", "both", "nobody"),
    "nvml_process_bytes": _choice(
        "NVML's figure for a process: right, not available, zero, or the process is not listed",
        *("exact", "unavailable", "zero", "unlisted"),
    ),
    "nvml_pids": _choice(
        "NVML's pids: in the caller's namespace, in the machine's, in one that nobody here is in, "
        "or all added up under pid 1, as in gVisor",
        *("caller", "host", "foreign", "sandbox"),
    ),
    "nvml_wide_records": Switch(False, "NVML's process records take 32 bytes, not 24, under the same names"),
    "nvml_used_includes_reserved": Switch(
        False, "Version 2 of NVML's memory query counts the reserve as used"
    ),
    "utilization": _choice(
        "NVML's utilization samples: right, not supported, with a nonsense entry, none though the card "
        "shows as busy, or under pids that nobody here has",
        *("supported", "unsupported", "garbage", "empty", "foreign"),
    ),
    "mig": _per_card("MIG is on. CUDA sees one instance, with half the memory and a UUID of its own"),
    "mig_denies_queries": Switch(False, "NVML denies the memory and the processes of a card with MIG"),
    "exclusive": _per_card("Exclusive-process mode: a second process's context gets 46, except under MPS"),
    "prohibited": _per_card("Prohibited mode: every new context gets 46"),
    "no_permission": _per_card("NVML gives no handle for the card, and a new context is not permitted"),
    "mps": _per_card(
        "Every process is a client of MPS, and NVML puts their memory and work down to its server"
    ),
    "mps_server_pid": Switch(
        0, "The pid under which NVML lists that server. With 0, one that nobody here has"
    ),
    "integrated": _per_card(
        "The card's memory is the host's, as on DGX Spark: NVML has no figure, and /proc/meminfo shows it"
    ),
    "host_used_bytes": Switch(0, "What the host's own programs hold of an integrated card"),
    "host_cache_bytes": Switch(0, "The page cache on an integrated card, which gives way to allocations"),
    "keeps_dead_pages": _per_card(
        "The card is a NUMA node, as on GH200: a dead process's pages show as used until another needs them"
    ),
    "cgroup_limits": Switch(False, "The driver is R615 and has memory limits per cgroup"),
    "checkpoint_time_percent": Switch(
        0, "How long checkpoints, restores and NVML's lag take, against the reported times. 0 is no wait"
    ),
    "checkpoint_lag_ms": Switch(
        -1, "How long a checkpointed process still shows. With -1, that percentage of a second"
    ),
    "lag_holds_memory": Switch(False, "During that lag, others really cannot have the memory"),
    "checkpoint_image": _choice(
        "A checkpoint takes host memory for the bytes that were written, or for all", "written", "full"
    ),
    "restore_extra_bytes": Switch(
        32 * MIB, "What a restore needs for a moment on each card, beyond its size"
    ),
    "refused_checkpoint": _choice(
        "The state in which a refused checkpoint leaves a process", "locked", "failed"
    ),
    "checkpoint_pools": _fate("with memory in a private pool or reserved for graphs"),
    "checkpoint_mappings": _fate("with host memory from cuMemCreate or a pool, or with access to a peer"),
    "checkpoint_layers": _fate("under MPS or through a thin loader"),
    "driver_thread": Switch(False, "cuInit starts a thread that sleeps in the driver's code for good"),
    "fast": Switch(
        False, "For benchmarks: cuMemAlloc ignores other threads and processes, and keeps no peak"
    ),
    "trace": Switch(False, "Record every call, for Machine.calls()"),
}

_TRUTH = {
    "1": True,
    "on": True,
    "true": True,
    "yes": True,
    "0": False,
    "off": False,
    "false": False,
    "no": False,
}


def encode(name: str, value: Value) -> int:
    """The number that the C side reads. Text is taken as typed on a command line."""
    if name not in SWITCHES:
        raise ValueError(f"the simulator has no switch {name!r}. It has: {', '.join(SWITCHES)}")
    switch = SWITCHES[name]
    if switch.choices:
        if value not in switch.choices:
            raise ValueError(f"switch {name} is one of {', '.join(switch.choices)}, not {value!r}")
        return switch.choices.index(str(value))
    if switch.is_per_card:
        return _cards(name, str(value).lower())
    if isinstance(switch.default, bool):
        if str(value).lower() not in _TRUTH:
            raise ValueError(f"switch {name} is on or off, not {value!r}")
        return _TRUTH[str(value).lower()]
    try:
        number = int(value)
    except ValueError:
        raise ValueError(f"switch {name} is a whole number, not {value!r}") from None
    if not min(int(switch.default), 0) <= number < 1 << 60:
        raise ValueError(f"switch {name} cannot be {number}")
    if name == "pool_chunk_bytes" and (number == 0 or number % (2 * MIB)):
        raise ValueError(f"switch {name} is a multiple of 2 MiB, not {number}")
    return number


def _cards(name: str, text: str) -> int:
    """A bit for each card."""
    if text in _TRUTH:
        return -_TRUTH[text]
    if not re.fullmatch(r"gpu(1[0-5]|[0-9])(\+gpu(1[0-5]|[0-9]))*", text):
        raise ValueError(f"switch {name} is on, off, or some cards, as in gpu0+gpu2, not {text!r}")
    return sum({1 << int(index) for index in re.findall(r"[0-9]+", text)})


def _header() -> str:
    lines = ["/* Generated from switches.py. */", "#pragma once", "enum {"]
    lines += [f"    SWITCH_{name.upper()}," for name in SWITCHES]
    lines += ["    SWITCH_COUNT", "};"]
    for name, switch in SWITCHES.items():
        if switch.choices:
            lines.append(
                "enum { " + ", ".join(f"{name}_{choice}".upper() for choice in switch.choices) + " };"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with open(sys.argv[1], "w") as header:
        header.write(_header())

"""Questions about the driver that no document answers. Each probe asks one, and returns what it saw.

A probe judges nothing: a crash or an error of the driver is an answer. Its CUDA calls are made by
puppets with no shim, which end with it. None changes the card's settings or takes managed memory.
"""

import dataclasses
import os
import statistics
import time
from pathlib import Path

from support import GiB, MiB, wait_until
from support.puppet import PuppetError

SLAB_BYTES = 256 * MiB
CHUNK_BYTES = 32 * MiB
PATTERN = 0xA5
RETURN_PATIENCE_SECONDS = 1

PROBES = {}


def probe(function):
    PROBES[function.__name__] = function
    return function


def not_run(reason):
    return {"not_run": reason}


def load_calls(puppet):
    puppet.execute("sys.path.insert(0, folder); from pool_calls import *", folder=str(Path(__file__).parent))
    return puppet


def client(box, **keywords):
    return load_calls(box.puppet(**keywords))


def hand_over(box, exporter, importer, descriptor):
    path = box.socket_path()
    importer.open_mailbox(path)
    exporter.post(path, descriptor)
    return importer.collect(path)


@dataclasses.dataclass
class Slab:
    """One allocation that fills a pool of its own, on its way from one puppet to another."""

    exporter: object
    importer: object
    pool: int
    pointer: int
    descriptor: int
    blob: bytes
    imported_pool: int = 0
    imported_pointer: int = 0

    @classmethod
    def offer(cls, box, exporter, importer, size=SLAB_BYTES):
        pool = exporter.create_pool(size)
        pointer = exporter.pool_alloc(pool, size)
        descriptor = hand_over(box, exporter, importer, exporter.export_pool(pool))
        return cls(exporter, importer, pool, pointer, descriptor, exporter.export_pointer(pointer))

    def accept(self, keep_descriptor=False):
        self.imported_pool, self.imported_pointer = self.importer.import_slab(self.descriptor, self.blob)
        if not keep_descriptor:
            self.importer.close_descriptor(self.descriptor)
        return self

    def drop(self):
        return self.importer.attempt("drop_slab", self.imported_pool, self.imported_pointer)

    def destroy(self):
        self.exporter.pool_free(self.pointer)
        self.exporter.destroy_pool(self.pool)


def watch_return(box, before_bytes):
    """Whether, and how soon, the card holds less than half a slab more than `before_bytes`."""
    start = time.monotonic()
    while (kept_bytes := box.used_bytes() - before_bytes) > SLAB_BYTES // 2:
        if time.monotonic() - start > RETURN_PATIENCE_SECONDS:
            return {"returned": False, "kept_bytes": kept_bytes}
        time.sleep(0.002)
    return {"returned": True, "after_ms": 1000 * (time.monotonic() - start)}


def kill_and_settle(box, puppet):
    """The card lets go of a context some time after its process has ended."""
    before_bytes = box.used_bytes()
    puppet.kill()
    wait_until(lambda: box.used_bytes() <= before_bytes - box.context_bytes // 2, "the context is gone", 10)


def survived(puppet, action):
    """What `action` returns, or "crashed" if the puppet dies of it."""
    try:
        return action()
    except PuppetError as error:
        if "no answer" not in str(error):
            raise
        wait_until(lambda: not puppet.alive(), "the puppet that did not answer is dead", 5)
        return "crashed"


@probe
def card(box):
    """What the other answers were measured on."""
    return client(box, context=False).describe_card()


@probe
def kept_descriptor(box):
    """Does importing a pool keep a descriptor, and does a forked or executed child then pin the slab?"""
    exporter, importer = client(box), client(box)
    warm = Slab.offer(box, exporter, importer, CHUNK_BYTES).accept()  # it opens what is opened only once
    warm.drop()
    warm.destroy()

    def opened_since(before):
        return [about for number, about in importer.open_descriptors().items() if before.get(number) != about]

    answers = {}
    # The last child closes every duplicate that the mark shows, to learn whether that is a cure.
    for how in ("no_child", "forked", "executed", "forked_and_closed"):
        before_bytes = box.used_bytes()
        before = importer.open_descriptors()
        slab = Slab.offer(box, exporter, importer)
        marking = importer.mark(slab.descriptor)
        slab.accept()
        kept = opened_since(before)
        child = importer.start_idle_child(how) if how != "no_child" else None
        answers[how] = {"drop": slab.drop()}
        slab.destroy()
        answers[how] |= watch_return(box, before_bytes)
        if child:
            importer.end_child(child)
            answers[how]["returned_after_its_end"] = watch_return(box, before_bytes)["returned"]
        else:
            answers |= {"marking": marking, "kept": kept, "kept_after_destroy": opened_since(before)}

    before = importer.open_descriptors()
    descriptor = hand_over(box, exporter, importer, exporter.export_handle(SLAB_BYTES))
    importer.mark(descriptor)
    importer.import_handle(descriptor, SLAB_BYTES)
    importer.close_descriptor(descriptor)
    return answers | {"kept_by_a_vmm_import": opened_since(before)}


@probe
def exporter_death(box):
    """After the exporter is killed, can the importer use and free its slab, and does the memory return?"""
    importer = client(box)
    before_bytes = box.used_bytes()
    slab = Slab.offer(box, client(box), importer).accept()
    importer.fill(slab.imported_pointer, PATTERN, SLAB_BYTES // 64)
    kill_and_settle(box, slab.exporter)

    def go_on():
        readable = importer.attempt("values_at", slab.imported_pointer) == "ok"
        return {
            "data_intact": readable and importer.values_at(slab.imported_pointer) == [PATTERN],
            "write": importer.attempt("fill", slab.imported_pointer, 1, MiB),
            "free_and_destroy": slab.drop(),
            "memory": watch_return(box, before_bytes),
        }

    return survived(importer, go_on)


@probe
def release(box):
    """Does the exporter's free and destroy return a slab, by what the importer has done?"""
    exporter = client(box)
    answers = {}
    for state in ("finished", "killed", "descriptor_open", "live"):
        alone_bytes = box.used_bytes()
        importer = client(box)
        both_bytes = box.used_bytes()
        slab = Slab.offer(box, exporter, importer).accept(keep_descriptor=state == "descriptor_open")
        if state == "killed":
            kill_and_settle(box, importer)
        elif state != "live":
            slab.drop()
        # With a live importer this breaks the driver's rule of order. The importer then touches nothing.
        freed = exporter.attempt("pool_free", slab.pointer)
        destroyed = exporter.attempt("destroy_pool", slab.pool)
        returned = watch_return(box, alone_bytes if state == "killed" else both_bytes)
        answers[state] = {"free": freed, "destroy": destroyed} | returned
        if state != "killed":
            kill_and_settle(box, importer)
        watch_return(box, alone_bytes)
    return answers


@probe
def pool_footprint(box):
    """Address space and descriptors for each capped pool, and how many pools two processes can share."""
    exporter, importer = client(box), client(box)
    Slab.offer(box, exporter, importer, CHUNK_BYTES).accept()  # the first pays for what is set up once
    before = exporter.footprint(), importer.footprint()
    most = min(1000, box.card_bytes // CHUNK_BYTES // 4)
    deadline = time.monotonic() + 10
    count, stopped_by = 0, "the probe's own bound"
    while count < most and time.monotonic() < deadline:
        try:
            Slab.offer(box, exporter, importer, CHUNK_BYTES).accept()
        except PuppetError as error:
            if "DriverError: " not in str(error):
                raise
            stopped_by = str(error).split("DriverError: ")[1].split()[0]
            break
        count += 1
    answers = {"pools": count + 1, "stopped_by": stopped_by}
    for name, puppet, (space, descriptors) in zip(
        ("exporter", "importer"), (exporter, importer), before, strict=True
    ):
        space_now, descriptors_now = puppet.footprint()
        answers[name] = {
            "address_bytes_per_pool": (space_now - space) // max(count, 1),
            "descriptors_per_pool": (descriptors_now - descriptors) / max(count, 1),
        }
    return answers


@probe
def large_import(box):
    """Does importing an allocation of more than 128 chunks still crash the importer?"""
    exporter = client(box)
    answers = {}
    for size in (4 * GiB, 4 * GiB + CHUNK_BYTES, 6 * GiB):
        if size + 4 * box.context_bytes > box.card_bytes:
            answers[f"{size // MiB}MiB"] = not_run("the card is too small")
            continue
        before_bytes = box.used_bytes()
        importer = client(box)
        slab = Slab.offer(box, exporter, importer, size)
        exporter.fill(slab.pointer + size - 4096, PATTERN, 4096)

        def read_the_end(slab=slab, size=size):
            try:
                values = slab.accept().importer.values_at(slab.imported_pointer + size - 4096)
            except PuppetError as error:
                if "DriverError: " not in str(error):
                    raise
                return str(error).split("DriverError: ")[1].split()[0]
            return "ok" if values == [PATTERN] else "wrong data"

        answers[f"{size // MiB}MiB"] = survived(importer, read_the_end)
        importer.kill()
        slab.destroy()
        watch_return(box, before_bytes)
    return answers


@probe
def pool_times(box):
    """How long each step of a slab's life takes, and whether it stalls a neighbour's kernels."""
    exporter, importer, neighbour = client(box), client(box), client(box)
    launching = neighbour.attempt("keep_launching")
    if launching == "ok":
        neighbour.longest_launch_ms()
        time.sleep(0.5)  # the quiet spell to compare with
        quiet_ms = neighbour.longest_launch_ms()
    answers = {}
    for size in (CHUNK_BYTES, GiB):
        rounds = []
        for _ in range(5):
            times = {}
            pool, times["create"] = exporter.timed("create_pool", size)
            pointer, times["allocate"] = exporter.timed("pool_alloc", pool, size)
            descriptor, times["export"] = exporter.timed("export_pool", pool)
            descriptor = hand_over(box, exporter, importer, descriptor)
            imported, times["import"] = importer.timed(
                "import_slab", descriptor, exporter.export_pointer(pointer)
            )
            importer.close_descriptor(descriptor)
            _, times["drop"] = importer.timed("drop_slab", *imported)
            _, times["free"] = exporter.timed("pool_free", pointer)
            _, times["destroy"] = exporter.timed("destroy_pool", pool)
            rounds.append(times)
        answers[f"{size // MiB}MiB_median_ms"] = {
            step: statistics.median(times[step] for times in rounds) for step in rounds[0]
        }
    answers["neighbours_longest_launch_ms"] = (
        {"quiet": quiet_ms, "meanwhile": neighbour.longest_launch_ms()}
        if launching == "ok"
        else not_run(f"a kernel cannot be launched: {launching}")
    )
    return answers


@probe
def attribution(box):
    """Whom NVML charges for shared memory, while the exporter lives and after it is killed."""
    answers = {"cgroups": not_run("it needs a limit set on the card, by root, with driver 615 or later")}
    for kind in ("pool", "vmm"):
        exporter, importer = client(box), client(box)
        before = importer.nvml_process_bytes()
        if not (before.get(exporter.pid) and before.get(importer.pid)):
            return answers | not_run(f"NVML has no figure for these processes: it lists {before}")
        if kind == "pool":
            Slab.offer(box, exporter, importer).accept()
        else:
            descriptor = hand_over(box, exporter, importer, exporter.export_handle(SLAB_BYTES))
            importer.import_handle(descriptor, SLAB_BYTES)
            importer.close_descriptor(descriptor)
        shared = importer.nvml_process_bytes()
        kill_and_settle(box, exporter)
        after = importer.nvml_process_bytes()
        answers[kind] = {
            "shared_bytes": SLAB_BYTES,
            "exporter_bytes": shared[exporter.pid] - before[exporter.pid],
            "importer_bytes": shared[importer.pid] - before[importer.pid],
            "importer_bytes_after_death": after[importer.pid] - before[importer.pid],
        }
        kill_and_settle(box, importer)
    return answers


@probe
def pool_sizing(box):
    """The chunk that backs a pool, whether maxSize bounds the sum, and whether a shared pool can shrink."""
    exporter = client(box)
    pool = exporter.create_pool(SLAB_BYTES)
    exporter.close_descriptor(exporter.export_pool(pool))
    pointer = exporter.pool_alloc(pool, 1)
    chunk_bytes = exporter.reserved_bytes(pool)
    exporter.pool_free(pointer)
    exporter.trim_pool(pool)

    bounded = exporter.create_pool(SLAB_BYTES)
    results = [exporter.attempt("pool_alloc", bounded, SLAB_BYTES // 2) for _ in range(3)]
    return {
        "chunk_bytes": chunk_bytes,
        "trim_gives_back": exporter.reserved_bytes(pool) < chunk_bytes,
        "max_size_bounds_the_sum": results[0] == "ok" and results[2] != "ok",
    }


@probe
def imported_pointers(box):
    """What works on an imported pointer, and whether one can be imported during a capture."""
    exporter, importer = client(box), client(box)
    pointer = Slab.offer(box, exporter, importer).accept().imported_pointer
    found = importer.address_range(pointer + MiB)
    graph = importer.attempt("fill_by_graph", pointer, PATTERN, 4096)
    answers = {
        "address_range": found
        if isinstance(found, str)
        else {"offset": found[0] - pointer, "bytes": found[1]},
        "ipc_handle": importer.attempt("get_ipc_handle", pointer),
        "rdma_capable": importer.rdma_capable(pointer),
        "captured_memset": graph
        if graph != "ok" or importer.values_at(pointer) == [PATTERN]
        else "wrong data",
        "nccl_between_gpus": not_run("the suite uses one card; NCCL on one card is among the frameworks"),
    }
    for mode in ("global", "relaxed"):
        slab = Slab.offer(box, exporter, importer)
        answers[f"import_during_{mode}_capture"] = importer.import_while_capturing(
            slab.descriptor, slab.blob, mode == "relaxed"
        )
    return answers


@probe
def contexts(box):
    """What a context costs, whether a pool needs one, and whether one serves the pools of every GPU."""
    puppet = client(box, context=False)
    count = puppet.device_count()
    before_bytes = box.used_bytes()
    without = puppet.attempt("create_pool", CHUNK_BYTES)
    puppet.open_context()
    answers = {
        "card_bytes": box.used_bytes() - before_bytes,
        "nvml_process_bytes": puppet.nvml_process_bytes().get(puppet.pid),
        "pool_without_context": without,
        "pool_of_another_gpu": not_run("only one GPU is visible"),
    }
    if count > 1:
        answers["pool_of_another_gpu"] = puppet.attempt("pool_alloc", puppet.create_pool(CHUNK_BYTES, 1), MiB)
    return answers


@probe
def boundaries(box):
    """Whether a slab crosses from one user, or one set of namespaces, to another."""
    answers = {
        "mps": not_run("it needs an MPS daemon, which changes how the card is shared"),
        "mig": not_run("it needs the card to be partitioned"),
        "checkpoint": not_run("a checkpoint with imported memory is reported to lose the process"),
    }
    if os.geteuid() != 0:
        return answers | dict.fromkeys(("uids", "namespaces"), not_run("it needs root"))
    exporter = client(box)

    def cross(importer):
        if result := importer.try_open():
            return not_run(f"no context can be made there: error {result}")
        slab = Slab.offer(box, exporter, load_calls(importer))
        return importer.attempt("import_slab", slab.descriptor, slab.blob)

    parent = client(box, context=False)
    answers["namespaces"] = (
        cross(parent.child(context=False)) if parent.enter_namespaces() else not_run("unshare is refused")
    )
    box.share()
    box.folder.chmod(0o1777)  # for that user's socket
    answers["uids"] = cross(box.puppet(user="user1", context=False))
    return answers


@probe
def hygiene(box):
    """Whether new slabs are zero, whether exported descriptors close on exec, and what NVML's list costs."""
    puppet = client(box)
    places = range(0, SLAB_BYTES, 2 * MiB)
    pool = puppet.create_pool(SLAB_BYTES)
    pointer = puppet.pool_alloc(pool, SLAB_BYTES)
    for offset in places:
        puppet.fill(pointer + offset, PATTERN, 4096)
    descriptor = puppet.export_pool(pool)
    closes_on_exec = puppet.closes_on_exec(descriptor)
    puppet.close_descriptor(descriptor)
    puppet.pool_free(pointer)
    puppet.destroy_pool(pool)

    fresh = puppet.pool_alloc(puppet.create_pool(SLAB_BYTES), SLAB_BYTES)
    times = puppet.process_list_ms(20)
    return {
        "fresh_slab_is_zero": all(puppet.values_at(fresh + offset) == [0] for offset in places),
        "descriptor_closes_on_exec": closes_on_exec,
        "process_list_ms": {"median": statistics.median(times), "longest": max(times)},
    }

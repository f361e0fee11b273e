"""Run by test_ray.py in a network with only loopback. Its argument holds each node's environment."""

import json
import os
import subprocess
import sys
import time

import puppet_main as cuda
import ray

import gpuquota.ray

GiB = 1 << 30
ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 with an outside address


def start_node(env, *flags):
    offer = subprocess.check_output([sys.executable, "-m", "gpuquota.ray"], env=env, text=True)
    offer = json.dumps(json.loads(offer) | {"disk": 1})
    small = ["--num-cpus=2", "--object-store-memory=80000000", "--disable-usage-stats"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address=127.0.0.2"]
    subprocess.run([*start, *small, f"--resources={offer}", *flags], env=env, check=True, stdout=sys.stderr)


def take(size):
    cuda.open_context()
    result, pointer = cuda.try_alloc(size)
    if not result:
        cuda.free(pointer)
    return result, cuda.mem_info()[1], os.getpid()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline


def jobs():
    command = [sys.executable, "-m", "gpuquota", "status", "--ray", ADDRESS, "--json"]
    nodes = json.loads(subprocess.check_output(command))["nodes"].values()
    return {
        node["gpus"][0]["total_bytes"] // GiB: [
            (j["name"], j["user"], j["gpus"][0]["limit_bytes"]) for j in node["jobs"]
        ]
        for node in nodes
    }


head, other = json.loads(sys.argv[1])
start_node(head, "--head", "--num-gpus=0", "--include-dashboard=false", f"--temp-dir={os.getcwd()}/r")
start_node(other, f"--address={ADDRESS}", "--num-gpus=2")
ray.init(ADDRESS)


@gpuquota.ray.remote(gpu_memory="12GiB")
class Server:
    def take(self, size):
        return take(size)


@gpuquota.ray.remote(gpu_memory="6GiB", max_calls=0)
def reused(size):
    return take(size)


@gpuquota.ray.remote(gpu_memory="7GiB")
def larger(size):
    return take(size)


def look():
    """What a plain task finds: its card's size, how many cards it sees, and any limit."""
    return (
        take(GiB)[1],
        len(ray.get_gpu_ids()),
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("0", "1"),
        [name for name in ("GPUQUOTA_LIMIT", "GPUQUOTA_JOB", "LD_AUDIT") if os.environ.get(name)],
    )


class Looker:
    def look(self):
        return look()


plain_task, plain_actor = ray.remote(num_gpus=1)(look), ray.remote(num_gpus=1)(Looker)


def describe():
    assigned = ray.get_runtime_context().get_assigned_resources()
    return assigned.get("gpu_memory"), assigned.get("disk"), os.environ.get("COLOUR"), take(GiB)[1]


@gpuquota.ray.remote(gpu_memory="3GiB", num_cpus=0)
class Described:
    def __init__(self):
        self.description = describe()

    def get(self):
        return self.description


described = gpuquota.ray.remote(gpu_memory="3GiB")(describe)
CHANGES = {"resources": {"disk": 1}, "runtime_env": {"env_vars": {"COLOUR": "red"}}}


@gpuquota.ray.remote(gpu_memory="2GiB", num_cpus=0)
def parent():
    own, actor = take(GiB)[1], plain_actor.remote()
    children = [plain_task.remote(), actor.look.remote(), described.options(**CHANGES).remote()]
    return own, *ray.get(children, timeout=90)


# What a task of ours starts is as it would be if the driver had started it.
as_usual, changed = (12 * GiB, 1, True, []), (3072, 1, "red", 3 * GiB)
assert ray.get(plain_task.remote()) == as_usual
assert ray.get(parent.remote()) == (2 * GiB, as_usual, as_usual, changed)

actor = Described.options(**CHANGES).remote()
assert ray.get(actor.get.remote()) == changed
ray.kill(actor)
assert ray.get(described.options(num_gpus=1).remote()) == (
    3072,
    None,
    None,
    3 * GiB,
)  # as in the first release
wait_until(lambda: not any(status.jobs for status in gpuquota.ray.status().values()))

# The first node has one card of 8 GiB, and the second two of 12 GiB.
servers = [Server.remote(), Server.remote()]
for server in servers:
    assert [ray.get(server.take.remote(n * GiB))[:2] for n in (11, 12)] == [(0, 12 * GiB), (2, 12 * GiB)]

answers = [ray.get(reused.remote(n * GiB)) for n in (5, 6, 5)]
assert [answer[:2] for answer in answers] == [(0, 6 * GiB), (2, 6 * GiB), (0, 6 * GiB)]
assert len({pid for _, _, pid in answers}) == 1
assert jobs() == {8: [("reused", "root", 6 * GiB)], 12: [("Server", "root", 12 * GiB)] * 2}

# The idle worker is still on the small card, and must not keep a task of another size from it.
assert [ray.get(larger.remote(n * GiB), timeout=90)[:2] for n in (6, 7)] == [(0, 7 * GiB), (2, 7 * GiB)]
assert ray.get(reused.remote(5 * GiB), timeout=90)[:2] == (0, 6 * GiB)

ray.kill(servers[0])
wait_until(lambda: sum(len(node.jobs) for node in gpuquota.ray.status().values() if len(node.gpus) == 2) == 1)
print("all held")

"""GPU memory that Ray places by and gpuquota enforces. Its public name is `gpuquota.ray`.

Each node offers what its broker can promise as a custom resource. The size is also part of the task's
runtime environment, and Ray reuses a worker only for the same one, so a worker has one limit for life.
The start-up hook makes a job of it, before any import can start CUDA.
"""

import contextlib
import functools
import gc
import inspect
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from gpuquota.clients import environment, loading, pressure
from gpuquota.clients.api.client import Client
from gpuquota.clients.api.job import Job
from gpuquota.quota import messages, widening
from gpuquota.quota.errors import DeviceFull, Error, InvalidValue, QuotaExceeded
from gpuquota.quota.sizes import MIB, parse_bytes, parse_duration

RESOURCE = "gpu_memory"  # in MiB

_RETRY_SECONDS = 0.2
_NODE_SECONDS = 60

_job: Job | None = None  # this worker's


def resources() -> dict[str, int]:
    """What this node offers, for `ray.init(resources=...)`. `python -m gpuquota.ray` prints it as JSON."""
    with Client() as client:
        return {RESOURCE: sum(gpu.capacity_bytes // MIB for gpu in client.status().gpus)}


def remote(*, gpu_memory: str | int, **options: Any) -> Callable[[Any], Any]:
    """As `ray.remote`, for a function or class that runs on one GPU under a limit of `gpu_memory`.

    A task's worker ends with it, as Ray's GPU tasks do, unless `max_calls` says otherwise.
    """
    size_bytes = parse_bytes(gpu_memory)
    if options.get("num_gpus"):
        raise InvalidValue("give gpu_memory in place of num_gpus: gpuquota picks the card")
    ray = import_ray()

    def decorate(target: Any) -> Any:
        task = (size_bytes, target.__name__)
        merged = _with_ours(*task, {"runtime_env": None, "resources": None} | options)
        if inspect.isclass(target):
            handle = ray.remote(**merged)(_as_actor(target, size_bytes))
        else:
            handle = ray.remote(**{"max_calls": 1} | merged)(_as_task(target, size_bytes))
        handle.options = functools.partial(_options, handle, *task)
        return handle

    return decorate


def _options(handle: Any, size_bytes: int, name: str, /, **options: Any) -> Any:
    """Ray's `options` replaces `resources` and `runtime_env` whole."""
    return type(handle).options(handle, **_with_ours(size_bytes, name, options))


def _with_ours(size_bytes: int, name: str, options: dict[str, Any]) -> dict[str, Any]:
    merged = dict(options)
    if "resources" in options:
        merged["resources"] = (options["resources"] or {}) | {RESOURCE: -(-size_bytes // MIB)}
    if "runtime_env" in options:
        merged["runtime_env"] = _marked(options["runtime_env"], f"{size_bytes}B:{name}")
    return merged


def _marked(runtime_env: dict[str, Any] | None, task: str) -> dict[str, Any]:
    given = dict(runtime_env or {})
    return given | {"env_vars": (given.get("env_vars") or {}) | {environment.RAY_TASK: task}}


@functools.cache
def _keep_limit_from_children() -> None:
    """What a worker submits inherits its runtime environment, and can only override a variable of that.

    Ray has no hook for it, so this wraps the two methods through which every task and actor is submitted.
    """
    ray = import_ray()
    functions, classes = ray.remote_function.RemoteFunction, ray.actor.ActorClass
    submit, create = functions._remote, classes._remote

    def is_marked(options: dict[str, Any]) -> bool:
        return environment.RAY_TASK in ((options.get("runtime_env") or {}).get("env_vars") or {})

    def submit_task(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if is_marked(options):
            return submit(self, args, kwargs, **options)
        for key in ("max_calls", "serialized_runtime_env_info"):  # `options` takes neither, and loses neither
            options.pop(key, None)
        options["runtime_env"] = _marked(options.get("runtime_env"), "")
        return self.options(**options).remote(*args or (), **kwargs or {})

    def create_actor(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if not is_marked(options):
            options["runtime_env"] = ray.runtime_env.RuntimeEnv(**_marked(options.get("runtime_env"), ""))
        return create(self, args, kwargs, **options)

    functions._remote, classes._remote = submit_task, create_actor


def status() -> dict[str, messages.Status | Error]:
    """Each live node's status, or why there is none, by `ADDRESS (node id)`. Call `ray.init` first."""
    ray = import_ray()
    ask = ray.remote(num_cpus=0)(_status_here)
    on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    asked = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": ask.options(
            scheduling_strategy=on_node(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(RESOURCE)
    }
    deadline = time.monotonic() + _NODE_SECONDS
    found: dict[str, messages.Status | Error] = {}
    for node, answer in sorted(asked.items()):
        try:
            data = ray.get(answer, timeout=max(1, deadline - time.monotonic()))
            found[node] = Error(data) if isinstance(data, str) else widening.read(data, messages.Status)
        except ray.exceptions.RayError as error:
            found[node] = Error(f"the node does not answer: {error}")
    return found


def _status_here() -> object:
    try:
        with Client() as client:
            return msgspec.to_builtins(client.status())
    except Error as error:
        return str(error)


def _as_task(function: Callable[..., Any], size_bytes: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def task(*arguments: Any, **keywords: Any) -> Any:
        with _turn(size_bytes):
            return function(*arguments, **keywords)

    @functools.wraps(function)
    def generator(*arguments: Any, **keywords: Any) -> Any:
        with _turn(size_bytes):
            yield from function(*arguments, **keywords)

    return generator if inspect.isgeneratorfunction(function) else task


def _as_actor(base: Any, size_bytes: int) -> type:
    def start(self: object, *arguments: Any, **keywords: Any) -> None:
        _claim(size_bytes)
        base.__init__(self, *arguments, **keywords)

    if inspect.isfunction(base.__init__):
        functools.update_wrapper(start, base.__init__)  # Ray checks calls against its signature
    return type(base.__name__, (base,), {"__init__": start, "__module__": base.__module__})


@contextlib.contextmanager
def _turn(size_bytes: int) -> Iterator[None]:
    """Ray takes the resource back when a task ends, so an idle worker is guaranteed only what it keeps."""
    _claim(size_bytes)
    try:
        yield
    finally:
        if _job is not None:
            gc.collect()
            pressure.drop_cache()
            with contextlib.suppress(Error):  # the task's own outcome matters more
                _job.resize(request=min(size_bytes, max(MIB, _job.usage().used_bytes)))


def _claim(size_bytes: int) -> None:
    global _job
    _keep_limit_from_children()
    if _job is not None:
        _regain(_job, size_bytes)
    elif not loading.is_too_late():  # or else an import has begun CUDA, and the variable's job caps it
        name = os.environ.get("GPUQUOTA_NAME") or os.environ.get("GPUQUOTA_JOB_NAME")
        _job = Client().reserve(size_bytes, name=name)
        environment.replace_own(_job.env)


def _regain(job: Job, size_bytes: int) -> None:
    wait = os.environ.get("GPUQUOTA_WAIT")
    deadline = time.monotonic() + (parse_duration(wait) if wait else float("inf"))
    while True:
        try:
            job.resize(size_bytes, size_bytes)
            return
        except (DeviceFull, QuotaExceeded):
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)


def import_ray() -> Any:
    try:
        import ray
        import ray.util.scheduling_strategies
    except ImportError:
        raise Error("this needs Ray. Install it with: pip install ray") from None
    return ray

"""Prometheus metrics. Labels are DCGM's where it has one, and no user can make their number grow for ever.

A scrape never reaches the control loop more than once a second, and one client is served at a time.
"""

import asyncio
import contextlib
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, get_args
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.messages import Event, EventKind, Status
from gpuquota.quota.text import quoted

MAX_USERS = 100
MAX_JOBS_PER_GPU = 50
OTHERS = "(others)"

_FRESH_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0
_GPU_FIGURES = {
    "total": "The card's memory",
    "capacity": "What can be promised on the empty card",
    "granted": "The requests of admitted jobs, and what they have borrowed",
    "used": "All that is in use on the card",
    "available": "The largest request that would be admitted now",
    "shared": "In buffers that jobs share",
    "unmanaged": "In use by processes with no limit",
    "broker": "In use by the broker's holder",
}
_HOST_FIGURES = {
    "budget": "The host memory that spilled and parked jobs may take",
    "parked": "Taken on the host by parked jobs",
    "spilled": "Taken on the host by spilled blocks",
}
_JOB_FIGURES = {
    "allowance": "Contexts that the Python API made, beside the limit",
    "limit": "The job's limit",
    "request": "The guaranteed part of the limit",
    "used": "What counts against the limit",
    "spilled": "What the job has placed on a peer or the host",
    "parked": "What the job has in host memory while it is parked",
}


class _Handler(WSGIRequestHandler):
    timeout = _PATIENCE_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(WSGIServer):
    def server_bind(self) -> None:
        """The inherited one looks its own name up, which can hang."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # a client that hangs up or stalls is no fault of the broker's


class _Server6(_Server):
    address_family = socket.AF_INET6


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InvalidValue(
            f"--metrics takes PORT or HOST:PORT, with a port of 1 to 65535, not {quoted(text)}"
        )
    return host.strip("[]") or "127.0.0.1", int(port)


class Metrics:
    def __init__(self, address: str) -> None:
        """Takes the port at once, so that a broker which cannot have it does not start."""
        host, port = parse_address(address)
        try:
            self._server = (_Server6 if ":" in host else _Server)((host, port), _Handler)
        except (OSError, UnicodeError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Error(f"metrics cannot be served on {quoted(f'{host}:{port}')}: {cause}") from None
        self._events: Counter[tuple[str, str]] = Counter()
        self._users: set[str] = set()
        self._families: list[Metric] = []
        self._made_at = -_FRESH_SECONDS

    def start(self, read_status: Callable[[], Status]) -> None:
        self._read_status = read_status
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._server.set_app(make_wsgi_app(registry))
        threading.Thread(target=self._server.serve_forever, args=(3600,), name="metrics", daemon=True).start()

    def count(self, event: Event) -> None:
        self._events[event.kind, self._user(event.user or OTHERS)] += 1

    def collect(self) -> list[Metric]:
        if time.monotonic() - self._made_at >= _FRESH_SECONDS:
            status, events = asyncio.run_coroutine_threadsafe(self._look(), self._loop).result(
                _PATIENCE_SECONDS
            )
            self._families = [*_of_gpus(status), *self._of_jobs(status), *_of_broker(status, events)]
            self._made_at = time.monotonic()
        return self._families

    async def _look(self) -> tuple[Status, Counter[tuple[str, str]]]:
        status = self._read_status()
        for job in status.jobs:
            job.user = self._user(job.user)
            for kind in get_args(EventKind):  # so that a user's first event shows as an increase
                self._events[kind, job.user] += 0
        return status, self._events.copy()

    def _user(self, name: str) -> str:
        if len(self._users) < MAX_USERS:
            self._users.add(name)
        return name if name in self._users else OTHERS

    @staticmethod
    def _of_jobs(status: Status) -> Iterator[Metric]:
        # Jobs of one user and name are added up, and ids are left out, so that a sweep is one series.
        sums: dict[str, dict[tuple[str, str], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for job in status.jobs:
            for share in job.gpus if job.state != "waiting" else ():
                figures = {figure: getattr(share, f"{figure}_bytes") for figure in _JOB_FIGURES}
                sums[share.uuid][job.user, job.name].update(figures)
        for jobs in sums.values():
            for user, name in sorted(jobs, key=lambda key: -jobs[key]["used"] - jobs[key]["parked"])[
                MAX_JOBS_PER_GPU:
            ]:
                jobs[user, OTHERS].update(jobs.pop((user, name)) if name != OTHERS else ())
        for figure, meaning in _JOB_FIGURES.items():
            family = GaugeMetricFamily(
                f"gpuquota_job_{figure}_bytes", meaning, labels=("gpu", "UUID", "user", "name")
            )
            for gpu in status.gpus:
                for key, total in sums[gpu.uuid].items():
                    family.add_metric((str(gpu.index), gpu.uuid, *key), total[figure])
            yield family

        counts = GaugeMetricFamily("gpuquota_jobs", "Jobs in each state", labels=("user", "state"))
        for key, count in Counter((job.user, job.state) for job in status.jobs).items():
            counts.add_metric(key, count)
        yield counts
        idle = GaugeMetricFamily(
            "gpuquota_idle_seconds", "The longest that a job has been idle", labels=("user",)
        )
        known = sorted((job.idle_seconds, job.user) for job in status.jobs if job.idle_seconds is not None)
        for user, seconds in {user: seconds for seconds, user in known}.items():
            idle.add_metric((user,), seconds)
        yield idle


def _of_gpus(status: Status) -> Iterator[Metric]:
    for figure, meaning in _GPU_FIGURES.items():
        family = GaugeMetricFamily(f"gpuquota_gpu_{figure}_bytes", meaning, labels=("gpu", "UUID"))
        # A card that has never been read has no known size, and is known to offer nothing.
        for gpu in [gpu for gpu in status.gpus if gpu.total_bytes or figure == "available"]:
            with contextlib.suppress(TypeError):  # unknown is absent, never zero
                family.add_metric((str(gpu.index), gpu.uuid), int(getattr(gpu, f"{figure}_bytes")))
        yield family
    readable = GaugeMetricFamily(
        "gpuquota_gpu_readable", "1 if the card can be read and served", labels=("gpu", "UUID")
    )
    for gpu in status.gpus:
        readable.add_metric((str(gpu.index), gpu.uuid), int(gpu.problem is None))
    yield readable
    off = GaugeMetricFamily(
        "gpuquota_gpu_parking_off", "1 if parking failed its self-test, or in use", labels=("gpu", "UUID")
    )
    for gpu in status.gpus:
        off.add_metric((str(gpu.index), gpu.uuid), int(gpu.parking == "failed"))
    yield off
    busy = GaugeMetricFamily(
        "gpuquota_gpu_utilization_ratio",
        "The part of about the last second in which the card was working",
        labels=("gpu", "UUID"),
    )
    for gpu in status.gpus:
        if gpu.utilization is not None:
            busy.add_metric((str(gpu.index), gpu.uuid), gpu.utilization / 100)
    yield busy
    traits = GaugeMetricFamily(
        "gpuquota_gpu_trait",
        "1 for each way in which the card is not a plain one",
        labels=("gpu", "UUID", "trait"),
    )
    for gpu in status.gpus:
        for trait in gpu.traits:
            traits.add_metric((str(gpu.index), gpu.uuid, trait), 1)
    yield traits


def _of_broker(status: Status, events: Counter[tuple[str, str]]) -> Iterator[Metric]:
    counter = CounterMetricFamily(
        "gpuquota_events", "Events since the broker started", labels=("kind", "user")
    )
    for key, count in events.items():
        counter.add_metric(key, count)
    yield counter
    for figure, meaning in _HOST_FIGURES.items():
        yield GaugeMetricFamily(f"gpuquota_host_{figure}_bytes", meaning, status[f"host_{figure}_bytes"])
    longest = max((job.age_seconds for job in status.jobs if job.state == "waiting"), default=0)
    yield GaugeMetricFamily("gpuquota_longest_wait_seconds", "The age of the oldest waiting job", longest)
    yield GaugeMetricFamily("gpuquota_warnings", "Faults that status shows", len(status.broker.warnings))

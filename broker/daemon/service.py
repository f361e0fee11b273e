"""A broker's life: its parts put together, its signals, its chores, and its end."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import gpuquota
from gpuquota import ulimits
from gpuquota.broker.cards.card import Card, find_cards
from gpuquota.broker.cards.cgroups import DriverLimits
from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.rows import Member, Members
from gpuquota.broker.core.store import Store
from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.daemon import systemd
from gpuquota.broker.daemon.claims import ClaimFolders
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.daemon.log import Log, logging_to
from gpuquota.broker.daemon.paths import Settings
from gpuquota.broker.daemon.rivals import Rivals
from gpuquota.broker.daemon.succession import Succession
from gpuquota.broker.host.background import finishes, in_thread, spawn
from gpuquota.broker.parking import testing
from gpuquota.broker.parking.room import Room
from gpuquota.broker.parking.weighing import Weighing
from gpuquota.broker.pools import shared
from gpuquota.broker.pools.ballast import Ballast
from gpuquota.broker.pools.slabs import Slabs
from gpuquota.broker.pools.supervisor import Pools
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.broker.serving import markers
from gpuquota.broker.serving.control import Control
from gpuquota.broker.serving.shims import Shims
from gpuquota.broker.stopping import may_signal_everyone, terminate
from gpuquota.quota import wire
from gpuquota.quota.config import Config
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.folder import CARDS_NAME, CONTROL_SOCKET_NAME, LOCK_NAME
from gpuquota.quota.messages import BrokerStatus
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.rules.machine import Rules
from gpuquota.quota.sizes import parse_duration
from gpuquota.quota.text import printable

if TYPE_CHECKING:
    from gpuquota.broker.serving.metrics import Metrics

LOG_NAME = "broker.log"
IDLE_SECONDS = 60.0
_CHORE_SECONDS = 1.0
_STALL_SECONDS = 2.0
_NVML_START_SECONDS = 30.0
_LEAST_DESCRIPTORS, _LEAST_THREADS = 32, 10  # for itself and one job on one card
_MAX_DESCRIPTORS = 1 << 20

_REMEMBERED_JOBS = 5000  # for `--limit auto`

_log = logging.getLogger(__name__)


def claim_resources() -> None:
    """Call first. Raises if a ulimit leaves too little for a broker."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MAX_DESCRIPTORS), most))
    ulimits.require(_LEAST_DESCRIPTORS, _LEAST_THREADS)


def run(
    folder: SocketFolder,
    settings: Settings,
    config: Config | None,
    ready: Callable[[], object],
    *,
    self_started: bool,
    metrics: "Metrics | None" = None,
) -> None:
    """Serves a folder that is locked already, until a signal or, if self-started, until it is idle.

    With no `config` it serves by the defaults until the file can be read.
    """
    sys.setswitchinterval(0.001)  # a thread that parses NVML's list must not hold up a grant for long
    with logging_to(os.path.join(folder.path, LOG_NAME) if self_started else None) as log:
        try:
            asyncio.run(_serve(folder, settings, config, ready, self_started, metrics, log))
        finally:
            folder.leave()


async def _serve(
    folder: SocketFolder,
    settings: Settings,
    config: Config | None,
    ready: Callable[[], object],
    self_started: bool,
    metrics: "Metrics | None",
    log: Log,
) -> None:
    finding = in_thread(find_cards)
    if not await finishes(finding, _NVML_START_SECONDS):
        raise Error(f"the NVIDIA driver has not answered for {_NVML_START_SECONDS:g}s.\nCheck nvidia-smi.")
    driver, cards = finding.result()
    with contextlib.ExitStack() as cleanup:
        broker = Broker(folder, settings, config or Config(), driver, cards, self_started, cleanup)
        if metrics:
            broker.report_to(metrics)
        if config is None:
            broker.await_config()
        await broker.start()
        gc.freeze()  # or every full collection would walk the modules, in the midst of some grant
        ready()
        await broker.serve(log)


def _idle_seconds() -> float:
    try:
        text = os.environ.get("GPUQUOTA_BROKER_IDLE")
        return parse_duration(text) if text else IDLE_SECONDS
    except InvalidValue as error:
        raise InvalidValue(f"GPUQUOTA_BROKER_IDLE: {error}") from None


class Broker:
    def __init__(
        self,
        folder: SocketFolder,
        settings: Settings,
        config: Config,
        driver: str,
        cards: list[Card],
        self_started: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._cards = {card.uuid: card for card in cards}
        self._idle_seconds = _idle_seconds() if self_started else None
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._troubles = Troubles(has_reader=not self_started)
        self._store = Store(settings.state_folder, self._troubles)
        cleanup.callback(self._store.close)

        members = self._members = Members()
        status = BrokerStatus(os.getpid(), gpuquota.__version__, self._troubles.texts)
        epoch = time.time() - time.monotonic()
        rules = Rules(config, members, broker=status, epoch=epoch, salt=os.urandom(6).hex())
        engine = self._engine = Engine(rules, self._store)
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        engine.feed(inputs.HostFound(host_bytes, None if may_signal_everyone() else os.geteuid()))
        for card in cards:
            engine.feed(card.found())
        self._rivals = Rivals({card.uuid: card.index for card in cards if card.has_uuid}, self._troubles)
        cleanup.callback(self._rivals.close)

        verdicts = Verdicts(settings.state_folder, driver)
        watches = self._watches = {card.uuid: CardWatch(card, engine, members) for card in cards}
        pools = {gpu: Pools(engine, watch, verdicts) for gpu, watch in watches.items()}
        slabs = {gpu: Slabs(pools[gpu], watch, members.rows_on[gpu]) for gpu, watch in watches.items()}
        self._slabs = slabs
        ballasts = {gpu: Ballast(engine, watch) for gpu, watch in watches.items()}
        self._shims = Shims(engine, members, watches, slabs)
        shared.serve(engine, watches)
        Weighing(engine, members, watches)
        self._room = Room(engine, watches)
        stored = testing.verdicts_in(settings.state_folder, driver)
        tests = {gpu: testing.Testing(engine, watch, pools[gpu], stored) for gpu, watch in watches.items()}
        self._parking_tests = tests.values()
        for test in self._parking_tests:
            test.load()
        self._control = Control(engine, self._shims.watcher.catch_up)
        ClaimFolders(folder.path, engine, self._shims.listener, self._control)
        self._driver_limits = DriverLimits(engine, self._cards, self._troubles)
        self._shims.on_welcome.append(self._driver_limits.enclose)
        self._shims.on_welcome.append(lambda member: self._warn(member, self._troubles.take_for_new))
        self._control.warnings_for = self._troubles.take_for_new
        # With the starter's too, or a card that only NVML fails on would have each job start a new broker.
        self._uuids = folder.started_for | {card.uuid for card in cards if card.has_uuid}
        if self_started:
            succession = Succession(folder, self._troubles, self._end, self._uuids, lambda: rules.idle)
            self._shims.gives_way = self._control.gives_way = succession.gives_way
            self._shims.leaves_for_cards = succession.leaves_for_cards
        engine.on(instructions.Sample, lambda step: watches[step.gpu].look_soon())
        engine.on(instructions.Evict, lambda step: pools[step.gpu].end_holder())
        engine.on(instructions.Evict, lambda step: tests[step.gpu].step_aside())
        engine.on(instructions.TestParking, lambda step: tests[step.gpu].test_soon())
        engine.on(instructions.Ballast, lambda step: ballasts[step.gpu].set(step.job, step.size_bytes))
        engine.on(instructions.Terminate, lambda step: spawn(terminate(step)))
        engine.on(instructions.Log, lambda step: _log.warning("%s", step.text))
        cleanup.callback(self._control.close)
        cleanup.callback(engine.stop)

    def report_to(self, metrics: "Metrics") -> None:
        self._engine.on(instructions.Publish, lambda step: metrics.count(step.event))
        metrics.start(self._engine.rules.status)

    def await_config(self) -> None:
        self._config_has_stalled("the defaults apply")
        spawn(self._configure(in_thread(self._settings.read_config)))

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._end, f"on {number.name}")
        loop.add_signal_handler(signal.SIGHUP, lambda: spawn(self._reload()))
        self._store.tend()
        self._engine.feed(inputs.Restore(dict(self._store.records)))
        self._engine.feed(inputs.Remember(await self._store.latest_jobs(_REMEMBERED_JOBS)))
        await asyncio.gather(*(watch.start() for watch in self._watches.values()))
        await self._configured()
        await self._rivals.look_if_due()
        if self._folder.is_open_to_tampering():
            text = f"anyone may write to {self._folder.path}, and so could replace the broker's sockets"
            self._troubles.report("folder", text)
        # A broker that a job started leaves alone the cards that none of its jobs uses.
        if self._idle_seconds is None and self._engine.rules.config.defaults.allocator != "direct":
            for slabs in self._slabs.values():
                slabs.test_soon()
        self._test_parking()
        self._listen({CARDS_NAME, CONTROL_SOCKET_NAME, wire.SOCKET_NAME})
        count = len(self._cards)
        _log.info("serving %d GPU%s in %s", count, "s" * (count != 1), self._folder.path)
        if self._folder.gid is not None and self._folder.choice.kind != "system":
            _log.info("the group's members reach it with: export GPUQUOTA_DIR=%s", self._folder.path)
        systemd.notify("READY=1")

    async def serve(self, log: Log) -> None:
        guard = spawn(self._guard_folder())
        lookout = spawn(self._look_for_rivals())
        busy_at = time.monotonic()
        while not await finishes(self._ending, _CHORE_SECONDS):
            now = time.monotonic()
            self._engine.rules.epoch = time.time() - now
            if not self._is_idle():
                busy_at = now
            elif self._idle_seconds is not None and now - busy_at >= self._idle_seconds:
                self._end("with nothing to do")
                break
            if guard.done():
                guard = spawn(self._guard_folder())
            if log.has_hung_for(_STALL_SECONDS):
                self._troubles.report(
                    "log", f"the log ({log.path or 'stderr'}) has stalled. Jobs are served on"
                )
            else:
                self._troubles.clear("log")
            self._store.tend()
            self._room.tend()
            if lookout.done():
                lookout = spawn(self._look_for_rivals())
        systemd.notify("STOPPING=1")
        _log.info("leaving %s. Jobs run on, and the next broker picks them up", self._ending.result())

    def _test_parking(self) -> None:
        """Without that policy, a card is tested only once a job on it has agreed to be parked."""
        idle = self._engine.rules.config.idle
        if self._idle_seconds is None and idle and idle.parks:
            for test in self._parking_tests:
                test.test_soon()

    async def _reload_verdicts(self) -> None:
        await asyncio.gather(*(test.reload() for test in self._parking_tests))
        self._test_parking()

    def _is_idle(self) -> bool:
        return (
            self._engine.rules.idle and not self._shims.listener.connections and not self._control.is_in_use
        )

    def _end(self, why: str) -> None:
        if not self._ending.done():
            self._ending.set_result(why)

    def _listen(self, names: set[str]) -> None:
        # Clients take the shim's socket as the sign of a broker, so it comes last.
        if CARDS_NAME in names:
            self._folder.name_cards(self._uuids)
        if CONTROL_SOCKET_NAME in names:
            self._control.listen(self._folder.listen(CONTROL_SOCKET_NAME, socket.SOCK_STREAM))
        if wire.SOCKET_NAME in names:
            self._shims.listener.listen(self._folder.listen(wire.SOCKET_NAME, socket.SOCK_SEQPACKET))

    async def _guard_folder(self) -> None:
        """Cleaners of /tmp remove files that are in use."""
        await self._advertise()
        missing = await in_thread(self._folder.missing)
        if not missing or self._ending.done():
            return
        if self._idle_seconds is not None and self._is_idle():
            return self._end("with nothing to do")
        try:
            self._folder.prepare()
            if LOCK_NAME in missing and not self._folder.lock(0, self_started=self._idle_seconds is not None):
                return self._end("because its files were removed and another broker has taken the folder")
            self._listen(missing)
        except Error as error:
            return self._troubles.report("files", f"the broker's files were removed, and {error}")
        self._troubles.clear("files")
        _log.warning("made again what was removed from %s: %s", self._folder.path, ", ".join(sorted(missing)))

    async def _reload(self) -> None:
        systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        reading = in_thread(self._settings.read_config)
        if await finishes(reading, _STALL_SECONDS):
            await self._configure(reading)
        else:
            self._config_has_stalled("the old one stays in force")
            spawn(self._configure(reading))
        spawn(self._reload_verdicts())
        systemd.notify("READY=1")

    def _config_has_stalled(self, meanwhile: str) -> None:
        text = f"the config {self._settings.config_path} does not answer. Until it does, {meanwhile}"
        self._troubles.report("config", text)

    async def _configure(self, reading: asyncio.Future[Config]) -> None:
        try:
            config = await reading
        except Error as error:
            self._troubles.report("config", f"the old config stays in force: {error}")
        else:
            self._troubles.clear("config")
            self._engine.feed(inputs.Configure(config))
            await self._configured()
            _log.info("reloaded %s", printable(self._settings.config_path))

    async def _configured(self) -> None:
        await self._advertise()
        for warning in self._engine.rules.config.warnings:
            _log.warning("%s", warning)
        await self._driver_limits.configured()

    async def _advertise(self) -> None:
        await in_thread(lambda: markers.advertise(self._folder.path, self._engine.rules.config))

    async def _look_for_rivals(self) -> None:
        await self._rivals.look_if_due()
        if self._troubles.concern_every_job:
            for member in self._members.by_key.values():
                self._warn(member, self._troubles.take_for_running)

    def _warn(self, member: Member, take: Callable[[str], list[str]]) -> None:
        if member.has_shim and member.connections and (job := self._engine.rules.job_id(member.job)):
            for text in take(job):
                asyncio.get_running_loop().call_soon(self._shims.warn, member, text)  # after its welcome

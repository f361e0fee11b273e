"""Who gets to serve a folder. A broker that was asked for takes over from one that a job started."""

import contextlib
import signal
import time
from collections.abc import Callable

from gpuquota import annexes
from gpuquota.broker.daemon.folder import SELF_STARTED_NAME, SocketFolder
from gpuquota.quota.errors import Error
from gpuquota.quota.text import printable

_LEAVING_SECONDS = 15.0
_SUCCESSOR_SECONDS = 5.0  # for the job that the last broker stepped aside for
_CONFIG_SECONDS = 8.0  # a home may have to be mounted first, and its users looked up


def serve(config_path: str | None, gid: int | None, metrics_address: str | None = None) -> None:
    """`gpuquota serve`."""
    folder = SocketFolder(gid)
    folder.prepare()
    with contextlib.ExitStack() as turn:
        turn.enter_context(folder.turn_to_start())
        from gpuquota.broker.daemon import service
        from gpuquota.broker.daemon.paths import Settings
        from gpuquota.broker.host import processes

        service.claim_resources()
        settings = Settings(folder.choice, config_path)
        config = settings.read_config_within(_CONFIG_SECONDS)  # before a working broker is ended for its sake
        if config is None:
            raise Error(
                f"{printable(settings.config_path)} has not answered for {_CONFIG_SECONDS:g}s.\n"
                "See to its file system, or name another file with --config."
            )
        pid = folder.server_pid()
        process = None if pid is None else processes.find(pid)
        if pid is not None and (process is None or pid != folder.read_pid(SELF_STARTED_NAME)):
            raise Error(f"a broker already serves {printable(folder.path)} (pid {pid or 'unknown'})")
        metrics = None
        if metrics_address is not None:
            from gpuquota.broker.serving.metrics import Metrics

            metrics = Metrics(metrics_address)
        if process is not None:
            for number in (signal.SIGTERM, signal.SIGCONT):
                processes.send_signal(process, number)
        if not folder.lock(_LEAVING_SECONDS, self_started=False):
            raise _locked(folder)
        service.run(folder, settings, config, turn.close, self_started=False, metrics=metrics)


def serve_unless_served(ready: Callable[[], object], job_pid: int, cards: frozenset[str]) -> None:
    """For a job that found no broker, or none for its `cards`. Calls `ready` once one listens."""
    with contextlib.ExitStack() as turn:
        folder = SocketFolder()
        _await_turn(turn, folder, job_pid)
        if cards:
            from gpuquota.broker.daemon import annexing

            if (chosen := annexing.choose(folder, cards)) is None:
                ready()
                return
            if chosen is not folder:
                _await_turn(turn, folder := chosen, job_pid)
        for _ in range(int(_LEAVING_SECONDS * 10)):  # the last one may be leaving, or remaking its socket
            if folder.server_pid() is not None and not annexes.lacks(folder.path, cards):
                ready()
                return
            if folder.lock(0.1, self_started=True):
                break
        else:
            raise _locked(folder)
        from gpuquota.broker.daemon import service
        from gpuquota.broker.daemon.paths import Settings

        def listening() -> None:
            turn.close()
            ready()

        service.claim_resources()
        settings = Settings(folder.choice, None)
        config = settings.read_config_within(_CONFIG_SECONDS)
        service.run(folder, settings, config, listening, self_started=True)


def _await_turn(turn: contextlib.ExitStack, folder: SocketFolder, job_pid: int) -> None:
    folder.prepare()
    deadline = time.monotonic() + _SUCCESSOR_SECONDS
    while folder.successor() not in (None, job_pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    turn.enter_context(folder.turn_to_start())


def _locked(folder: SocketFolder) -> Error:
    return Error(f"a broker holds the lock in {printable(folder.path)} but does not listen. End it first")

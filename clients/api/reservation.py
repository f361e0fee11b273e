"""A job's grant: waited for, kept through restarts of the broker, and let go."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping

import msgspec

from gpuquota.clients.api import numbering
from gpuquota.clients.api.channel import RETRY_SECONDS, Alarm, Channel, Control, Interrupted
from gpuquota.clients.api.rendezvous import BrokerLost, tell_user, warn
from gpuquota.clients.environment import JOB_PARKS, JOB_TIME_LIMIT, job_environment
from gpuquota.quota import messages, reserve
from gpuquota.quota.errors import Error
from gpuquota.quota.options import VARIABLE, given_in

_RELEASE_SECONDS = 2.0  # a hung broker must not hold up the end of a job
_HOLD_SECONDS = 60.0  # to start a holder and take the memory from the card
_MAX_RETRY_SECONDS = 0.5
_TOLD_EVENTS = ("uncapped", "idle", "stopping", "parked")


def environment_for(request: messages.Reserve, environ: Mapping[str, str], pid: int) -> dict[str, str]:
    """A copy of `environ` with the job's settings in place of those that it had."""
    texts = reserve.options_of(request).texts()
    texts.pop("gpus", None)  # it has them, and a job that it starts asks for its own number
    # GPUQUOTA_NAME would name the jobs that its children split off, too.
    settings = {name: texts.get(name) for name in given_in(VARIABLE) if name != "name"}
    kept = {key: value for key, value in environ.items() if key not in ("GPUQUOTA_NAME", JOB_TIME_LIMIT)}
    return job_environment(
        kept | ({JOB_TIME_LIMIT: texts["time_limit"]} if "time_limit" in texts else {}),
        token=request.token,
        name=request.name,
        pid=pid,
        **settings,
    )


class Reservation:
    """Made by waiting for the job's admission. It belongs to this process: a forked child cannot end it."""

    def __init__(
        self, control: Control, request: messages.Reserve, on_wait: Callable[[str], object] | None = None
    ) -> None:
        self._control = control
        self._request = request
        control.rendezvous.needed_cards = request.cards or []
        self.wait_seconds = request.wait_seconds
        self._pid = os.getpid()
        self._channel: Channel | None = None
        self._request_id = 0
        self._keeper: threading.Thread | None = None
        self._released = Alarm()
        self._releasing = threading.Lock()
        self._has_told_of_stop = False
        try:
            granted = self._wait_for_room(on_wait or (lambda _: None))
            self.uuids = [share.uuid for share in granted.job.gpus]
            device_ids = granted.device_ids or request.options.get("device_ids", "uuid")
            self._cards = numbering.variables([*self.uuids, *granted.peers], device_ids)
        except BaseException:
            self.release()  # leaves the queue
            raise
        warn(granted.warnings)
        self.token = request.token
        self.job = granted.job
        self.limit = granted.limit

    @property
    def is_kept(self) -> bool:
        return self._keeper is not None and self._keeper.is_alive()

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """A copy of `environ` under which any program is part of the job, and sees only its GPUs."""
        asked = msgspec.structs.replace(self._request, limit=self.limit, wait_seconds=self.wait_seconds)
        result = environment_for(asked, environ, self._pid) | self._cards
        if self.job.park_after_seconds is not None:  # also by the config's idle policy
            result[JOB_PARKS] = "1"
        if self._control.rendezvous.is_named:
            result["GPUQUOTA_DIR"] = self._control.rendezvous.path  # absolute: the job may change folder
        return result

    def hello(self) -> dict[str, str]:
        """What a process of the job tells the broker about it (`wire.HELLO_KEYS`)."""
        from gpuquota.quota.wire import HELLO_NAMES, HELLO_VARIABLES

        environ = self.environment({})
        found = {
            key: environ[name]
            for key, name in zip(HELLO_VARIABLES, HELLO_NAMES, strict=True)
            if name in environ
        }
        return found | {"gpus": str(len(self.uuids))}

    def keep(
        self, root_pid: int | None = None, on_pressure: Callable[[messages.Event], object] | None = None
    ) -> None:
        """Starts the thread that hears the job's events, and claims it again from each new broker."""
        self._keeper = threading.Thread(
            target=self._keep, args=(root_pid, on_pressure), name="gpuquota-job", daemon=True
        )
        self._keeper.start()

    def release(self, exit_status: int | None = None) -> messages.JobRecord | None:
        """Never fails: a broker that cannot be told sees the end of this process for itself."""
        if os.getpid() != self._pid or not self._releasing.acquire(blocking=False):
            return None
        self._released.set()
        if self._keeper is not None:
            self._keeper.join()
        request = messages.Release(self._request.token, exit_status)
        for _ in range(2):  # the open channel may lead to a broker that has just been replaced
            try:
                self._channel = self._channel or self._reconnect()
                record = self._channel.call(request, messages.Released, _RELEASE_SECONDS).record
                if record and record.stopped_by and self._keeper and not self._has_told_of_stop:
                    tell_user(f'gpuquota: job "{record.name}" was stopped by {record.stopped_by}.')
                return record
            except BrokerLost:
                continue
            except (Error, OSError):
                break
            finally:
                self._disconnect()
        return None

    def _wait_for_room(self, on_wait: Callable[[str], object]) -> messages.Reserved:
        allowed = self._request.wait_seconds
        deadline = time.monotonic() + (math.inf if allowed is None else allowed)
        lost_at: float | None = None
        is_queued = False
        while True:
            try:
                self._channel = self._control.open()
                left = max(0.0, deadline - time.monotonic())
                if allowed is not None and is_queued:
                    self._request = msgspec.structs.replace(self._request, wait_seconds=left)
                self._request_id = self._channel.send(self._request)
                slack = left if is_queued else _HOLD_SECONDS if self._request.hold else 0
                reply = self._channel.receive(self._request_id, slack + self._control.timeout)
                while not isinstance(reply, messages.Reserved):
                    if isinstance(reply, messages.Waiting):
                        is_queued, lost_at = True, None
                        on_wait(reply.message)
                    reply = self._channel.receive(self._request_id, left + self._control.timeout)
                return reply
            except BrokerLost as error:
                self._disconnect()
                if lost_at is None:
                    lost_at = time.monotonic()
                    if is_queued:
                        on_wait(
                            "gpuquota: the broker has gone away. The job keeps its place for the next one"
                        )
                patience = deadline if is_queued else lost_at + self._control.timeout
                if not self._control.has_met_broker or time.monotonic() >= patience:
                    raise error from None
                time.sleep(RETRY_SECONDS)

    def _keep(self, root_pid: int | None, on_pressure: Callable[[messages.Event], object] | None) -> None:
        # The job already runs on these cards, so a broker that has lost its store must not pick others.
        claim = msgspec.structs.replace(
            self._request,
            devices=self.uuids,
            gpus=None,
            visible=None,
            cards=None,
            limit=self.limit,
            wait_seconds=None,
        )
        pause = RETRY_SECONDS / 2
        with contextlib.suppress(Interrupted):
            while True:
                try:
                    if self._channel is None:
                        self._channel = self._reconnect()
                        self._request_id = self._channel.send(claim)
                        pause = RETRY_SECONDS / 2
                    self._listen(self._channel, root_pid, on_pressure)
                except (BrokerLost, OSError):
                    self._disconnect()
                except Error:
                    return  # the job was stopped, or this broker will not have it
                if self._released.wait(pause):
                    return
                pause = min(pause * 2, _MAX_RETRY_SECONDS)

    def _listen(
        self, channel: Channel, root_pid: int | None, on_pressure: Callable[[messages.Event], object] | None
    ) -> None:
        if root_pid is not None:
            channel.send(messages.Started(self.token, root_pid))
        while True:
            reply = channel.receive(self._request_id, math.inf, self._released)
            if isinstance(reply, messages.Reserved):
                self.job = reply.job
                warn(reply.warnings)
            elif isinstance(reply, messages.Event) and reply.kind == "pressure" and on_pressure:
                on_pressure(reply)
            elif isinstance(reply, messages.Event) and reply.kind in _TOLD_EVENTS:
                self._has_told_of_stop |= reply.kind == "stopping"
                tell_user(f"gpuquota: {reply.message}.")

    def _reconnect(self) -> Channel:
        # Keeping a grant is no reason to start a broker: whoever next needs one does that.
        return Channel(self._control.rendezvous, start=False, timeout=_RELEASE_SECONDS)

    def _disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

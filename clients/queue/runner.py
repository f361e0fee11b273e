"""Offers the broker the next few jobs, and forks a keeper for each that is admitted.

It keeps nothing that the queue's file lacks, so it may be killed at any moment. Its offers end with it, and
the next runner makes them again. It sleeps until the broker answers, a child ends or somebody pokes it.
"""

import contextlib
import fcntl
import math
import os
import re
import signal
import time
from dataclasses import dataclass

from gpuquota.clients.api.channel import DEFAULT_TIMEOUT_SECONDS, Channel
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.environment import new_token
from gpuquota.clients.queue import booking, ending, host, keeper, launch, place, plan, rows, store
from gpuquota.clients.queue.rows import REBOOT, WAITING, Row, Setting
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error
from gpuquota.quota.sizes import format_duration

_ANSWER_SECONDS = 0.1  # the broker is silent about a job whose room is on its way
_ASIDE_SECONDS = 0.02  # a turn would hold the queue's file just when a starting job has to write it
_ADOPTED_SECONDS = 1.0  # between looks at keepers that are not our children
_IDLE_SECONDS = 60.0  # a `submit` may be killed between its commit and its poke
_PRUNE_SECONDS = 86400.0
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.1, 3.0
_SAME_TROUBLE_SECONDS = 0.5
_GOING_SECONDS = 5.0
_STOPPED = re.compile(r"was stopped by (.+) while it waited$")


@dataclass
class _Offer:
    row: Row
    setting: Setting
    request: messages.Reserve
    request_id: int | None = None  # on the present channel
    is_answered: bool = False
    due_at: float = 0.0  # until then, or its answer, later jobs are held back so that they cannot pass it


class Runner:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rendezvous = Rendezvous()
        self._lock = os.open(os.path.join(folder, launch.LOCK_NAME), os.O_RDWR | os.O_CREAT, 0o600)
        self._pipe = -1
        self._channel: Channel | None = None
        self._offers: dict[int, _Offer] = {}  # by the job's id
        self._keepers: dict[int, _Offer] = {}  # our children, by pid
        self._withdrawn: dict[str, int | None] = {}  # tokens to release, with the request that does
        self._pruned_at = -math.inf
        self._pause_seconds = _LEAST_PAUSE_SECONDS
        self._paused_at = self._aside_until = -math.inf

    def take_charge(self) -> bool:
        """False if another runner has."""
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if launch.poke(self._folder):
                    return False
                time.sleep(0.02)  # the last one is leaving, or a job of its is still starting
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, f"{os.getpid():<10}\n".encode(), 0)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(os.path.join(self._folder, launch.PIPE_NAME), 0o600)
        self._listen()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._tell_trouble(None)
        with contextlib.suppress(Error):  # so that whoever started us sees what a restart has interrupted
            self._see_to_running()
        return True

    def run(self) -> None:
        while place.has_store(self._folder):
            try:
                if not self._turn():
                    store.clear_journal(self._folder)
                    return
            except (Error, OSError) as error:
                if isinstance(error, BrokerUnavailable):
                    self._disconnect()
                self._tell_trouble(str(error))
                self._pause()

    def _pause(self) -> None:
        """Longer each time, while one trouble follows close on another."""
        is_same = time.monotonic() < self._paused_at + _SAME_TROUBLE_SECONDS
        longer = min(2 * self._pause_seconds, _MOST_PAUSE_SECONDS)
        self._pause_seconds = longer if is_same else _LEAST_PAUSE_SECONDS
        time.sleep(self._pause_seconds)
        self._paused_at = time.monotonic()

    def _turn(self) -> bool:
        """Whether there is more to do."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._pipe, 1 << 16)
        self._reap()
        seconds = self._see_to_running()
        if time.monotonic() > self._pruned_at + _PRUNE_SECONDS:
            with store.writing(self._folder) as queue:
                queue.prune()
            self._pruned_at = time.monotonic()
        if self._is_done():
            return False
        seconds = min(seconds, self._offer())
        assert self._channel
        while (reply := self._channel.next_reply(seconds, self._pipe)) and not self._hear(reply):
            pass
        while (seconds := self._aside_until - time.monotonic()) > 0:
            if reply := self._channel.next_reply(seconds):
                self._hear(reply)
        return True

    def _listen(self) -> None:
        self._pipe = os.open(os.path.join(self._folder, launch.PIPE_NAME), os.O_RDWR | os.O_NONBLOCK)
        signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)

    def _is_done(self) -> bool:
        with store.reading(self._folder) as queue:
            if queue.has_work():
                return False
        # Whoever adds a job after the second look finds the pipe closed, and starts another runner.
        signal.set_wakeup_fd(-1)
        os.close(self._pipe)
        is_done = False
        try:
            with store.reading(self._folder) as queue:
                is_done = not queue.has_work()
        finally:
            if not is_done:
                self._listen()
        return is_done

    def _reap(self) -> None:
        has_failed = False
        for pid, offer in list(self._keepers.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._keepers[pid]
                if status:  # it may never have taken the job over
                    self._withdrawn[offer.request.token] = None
                    has_failed = True
        if has_failed:  # or a full disk would have us fork without end
            self._flush_withdrawn()
            self._pause()

    def _see_to_running(self) -> float:
        """Concludes the jobs that have ended with no keeper. Returns the seconds until the next look."""
        with store.reading(self._folder) as queue:
            running = queue.select("state = 'running'")
        seconds = _IDLE_SECONDS
        for row in running:
            if row.boot != host.boot():
                self._conclude(row, None, REBOOT)
            elif row.keeper_pid in self._keepers:
                continue
            elif host.look_at(row.keeper_pid, row.keeper_start).is_alive:
                seconds = _ADOPTED_SECONDS
            elif not (root := host.look_at(row.root_pid, row.root_start)).is_alive:
                self._conclude(row, root.exit_status, None)
            else:
                seconds = _ADOPTED_SECONDS
        return seconds

    def _conclude(self, seen: Row, status: int | None, upset: str | None) -> None:
        record = None if upset else self._record_of(seen)
        with store.writing(self._folder) as queue:
            row = queue.get(seen.id)
            if row and (row.state, row.attempts) == (seen.state, seen.attempts):
                known = (status, row.exit_status, record and record.exit_status)
                status = next((each for each in known if isinstance(each, int)), None)
                upset = upset or (None if status is not None else "the loss of its keeper")
                if line := ending.conclude(queue, row, status, record, upset):
                    ending.note(self._folder, row, line)

    def _record_of(self, row: Row) -> messages.JobRecord | None:
        """Only the broker knows whether an admin stopped it."""
        with contextlib.suppress(Error), self._open_channel(start=False) as channel:
            request = messages.GetHistory(row.started_at or 0.0)
            records = channel.call(request, messages.History, DEFAULT_TIMEOUT_SECONDS).jobs
            return next(
                (each for each in records if (each.id, each.uid) == (str(row.id), os.geteuid())), None
            )
        return None

    def _offer(self) -> float:
        """Takes one step towards offering what the plan says. Returns the seconds until the next."""
        with store.reading(self._folder) as queue:
            attempts = {offer.row.id: offer.row.attempts for offer in self._keepers.values()}
            planned = filter(None, map(queue.get, plan.offers(queue, self._count_starting(queue))))
            wanted = {row.id: row for row in planned if attempts.get(row.id, -1) < row.attempts}
            for job_id, offer in list(self._offers.items()):
                if job_id not in wanted or wanted[job_id].options != offer.row.options:
                    self._withdraw(offer)
            unsent = (row for row in wanted.values() if not self._is_sent(row))
            if (row := next(unsent, None)) and row.id not in self._offers:
                setting = queue.setting(row)
                self._offers[row.id] = _Offer(row, setting, row.request(setting, new_token()))
            deadline = queue.value(
                "SELECT min(deadline) FROM jobs INDEXED BY deadlines "
                "WHERE state = 'waiting' AND deadline IS NOT NULL"
            )
            highest_id = queue.highest_id()
        channel = self._connect(self._offers[row.id].request if row else None, highest_id)
        self._flush_withdrawn()
        now = time.monotonic()
        if (due_at := max((offer.due_at for offer in self._offers.values()), default=0.0)) > now:
            return due_at - now
        if row:
            offer = self._offers[row.id]
            offer.is_answered = False
            offer.request_id, offer.due_at = channel.send(offer.request), now + _ANSWER_SECONDS
            return _ANSWER_SECONDS
        if deadline is not None and deadline <= time.time():
            is_settled = all(offer.is_answered for offer in self._offers.values())
            return 0.0 if is_settled and self._expire() else _ADOPTED_SECONDS
        return _IDLE_SECONDS if deadline is None else deadline - time.time()

    def _count_starting(self, queue: store.Store) -> int:
        ids = ",".join(str(offer.row.id) for offer in self._keepers.values())
        return int(queue.value(f"SELECT count(*) FROM jobs WHERE id IN ({ids}) AND +state = 'waiting'"))

    def _is_sent(self, row: Row) -> bool:
        return row.id in self._offers and self._offers[row.id].request_id is not None

    def _expire(self) -> bool:
        """Once all that could start have. Returns whether any job gave up."""
        starting = {offer.row.id for offer in self._keepers.values()}
        with store.writing(self._folder) as queue:
            late = queue.select("state = 'waiting' AND deadline <= ? ORDER BY id DESC", time.time())
            late = [row for row in late if row.id not in starting]
            for row in late:
                allowed = format_duration(rows.read(row.options).wait or 0)
                queue.end(row, problem=f"its turn did not come within {allowed}, which --wait allowed")
        return bool(late)

    def _withdraw(self, offer: _Offer) -> None:
        del self._offers[offer.row.id]
        self._withdrawn[offer.request.token] = None

    def _flush_withdrawn(self) -> None:
        for token, request_id in self._withdrawn.items():
            if request_id is None and self._channel is not None:
                self._withdrawn[token] = self._channel.send(messages.Release(token))

    def _connect(self, request: messages.Reserve | None, highest_id: int) -> Channel:
        """Also with nothing to offer, since running jobs need a broker and their keepers start none."""
        if self._channel is None:
            self._rendezvous.needed_cards = (request and request.cards) or self._rendezvous.needed_cards
            with contextlib.ExitStack() as undo:
                channel = undo.enter_context(self._open_channel(start=True))
                booking.introduce(channel, highest_id)
                undo.pop_all()
            self._channel = channel
            self._tell_trouble(None)
        return self._channel

    def _open_channel(self, *, start: bool) -> Channel:
        return Channel(self._rendezvous, start=start, timeout=DEFAULT_TIMEOUT_SECONDS)

    def _disconnect(self) -> None:
        """The next broker finds our offers in its store, so they keep their tokens."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
        self._withdrawn = dict.fromkeys(self._withdrawn)
        for offer in self._offers.values():
            offer.request_id, offer.due_at = None, 0.0

    def _hear(self, reply: messages.Reply | messages.LaterReply) -> bool:
        """Whether it calls for another turn."""
        self._withdrawn = {token: sent for token, sent in self._withdrawn.items() if sent != reply.id}
        offer = next((each for each in self._offers.values() if each.request_id == reply.id), None)
        if offer is None:
            return False
        offer.due_at, offer.is_answered = 0.0, True
        if isinstance(reply.body, messages.Reserved):
            # The broker gives another id while it has yet to see the last attempt's processes go.
            if reply.body.job.id != offer.request.id and time.time() < offer.row.queued_at + _GOING_SECONDS:
                self._withdraw(offer)
                time.sleep(_LEAST_PAUSE_SECONDS)
            else:
                self._start(offer)
        elif isinstance(reply.body, messages.Failure):
            del self._offers[offer.row.id]
            self._turn_away(offer.row, reply.body.message)
        self._tell_trouble(None)
        return True

    def _start(self, offer: _Offer) -> None:
        """The keeper sees whether the row has changed since it was offered."""
        self._withdraw(offer)  # unless a keeper comes of it
        log = ending.open_log(self._folder, offer.row)
        try:
            if (pid := os.fork()) == 0:
                keeper.keep(self._folder, offer.row, offer.setting, offer.request, self._lock, log)
        finally:
            os.close(log)
        self._keepers[pid] = offer
        del self._withdrawn[offer.request.token]
        if self._offers:  # the broker has others, so the next turn can wait
            self._aside_until = time.monotonic() + _ASIDE_SECONDS

    def _turn_away(self, seen: Row, message: str) -> None:
        stopped = _STOPPED.search(message)
        if not stopped:
            # A driver that is not back after a restart is no reason to fail every job in the queue.
            with self._open_channel(start=False) as channel:
                reply = channel.call(messages.GetStatus(), messages.StatusReply, DEFAULT_TIMEOUT_SECONDS)
            if all(gpu.problem for gpu in reply.status.gpus):
                raise Error(message)
        with store.writing(self._folder) as queue:
            if (row := queue.get(seen.id)) and (row.state, row.options) == (WAITING, seen.options):
                queue.end(row, **({"stopped_by": stopped[1]} if stopped else {"problem": message}))

    def _tell_trouble(self, text: str | None) -> None:
        path = os.path.join(self._folder, launch.TROUBLE_NAME)
        with contextlib.suppress(OSError):
            if text is None:
                os.unlink(path)
            else:
                with open(path, "w", errors="replace") as file:
                    file.write(text)

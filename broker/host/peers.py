"""Who is at the other end of a socket. Names may come from a directory server, so the loop never asks."""

import asyncio
import functools
import grp
import os
import pwd
import resource
import time
import weakref
from collections import Counter

from gpuquota.broker.host import processes
from gpuquota.broker.host.background import in_thread
from gpuquota.broker.host.credentials import Credentials
from gpuquota.quota.bounds import MAX_CONNECTIONS_PER_USER
from gpuquota.quota.rules.inputs import Peer, Process

NOT_VISIBLE = (
    "the broker cannot see this process, so it could not tell when it ends. "
    "Run the broker in the machine's own pid namespace"
)

_FRESH_SECONDS = 60
_REFUSED_CONNECTIONS = 32  # past a user's limit, this many are kept long enough to be told why

_turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()


def user_exists(name: str) -> bool:
    try:
        return name.isdecimal() or bool(pwd.getpwnam(name))
    except KeyError:
        return False


def group_exists(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except KeyError:
        return False


def user_name(uid: int) -> str:
    return _account(uid, time.monotonic() // _FRESH_SECONDS)[0]


def group_names(uid: int) -> tuple[str, ...]:
    return _account(uid, time.monotonic() // _FRESH_SECONDS)[1]


@functools.lru_cache(maxsize=1024)
def _account(uid: int, _period: float) -> tuple[str, tuple[str, ...]]:
    """Groups are the account's, not the process's, which could drop one to escape its quota."""
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return str(uid), ()
    return account.pw_name, tuple(map(_group_name, os.getgrouplist(account.pw_name, account.pw_gid)))


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


async def identify(credentials: Credentials, *, fully: bool) -> Peer:
    """Each user's requests take turns, in order, so one that hangs or floods holds up only that user."""
    uid = credentials.uid

    def look() -> Peer:
        pid = processes.owner_of_thread(credentials.pid)
        process = processes.find(pid) or Process(pid, 0)
        user, groups = _account(uid, time.monotonic() // _FRESH_SECONDS)
        if not fully:
            return Peer(process, uid, user, groups)
        return Peer(process, uid, user, groups, processes.arguments_of(pid), processes.ancestors(pid))

    async with _turns.setdefault(uid, asyncio.Lock()):
        return await in_thread(look)


class Connections:
    """Counts each user's connections to one socket."""

    def __init__(self) -> None:
        # A connection may cost four descriptors, and one user must not have them all.
        self.limit = min(MAX_CONNECTIONS_PER_USER, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6)
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, uid: int) -> bool:
        """False, and not counted, if it must be closed without a word."""
        if self._counts[uid] >= self.limit + _REFUSED_CONNECTIONS:
            return False
        self._counts[uid] += 1
        return True

    def remove(self, uid: int) -> None:
        self._counts[uid] -= 1
        if not self._counts[uid]:
            del self._counts[uid]

    def refusal(self, uid: int) -> str | None:
        if self._counts[uid] <= self.limit:
            return None
        return f"you have reached the limit of {self.limit} connections to the broker. End some of your jobs"

"""The mark by which `stop` knows a forked worker whose parent has died. The start-up hook imports this.

Such a worker pins its parent's GPU memory, yet has no connection to the broker. Nor does /proc show its
token, which was set after the exec, and which a broker without root could not read anyway. So the mark is
the soft RLIMIT_LOCKS: Linux has ignored that limit since 2.4, and shows it to every user.
"""

RLIMIT_LOCKS = 10

_PRIME = (1 << 61) - 1


def mark_of(token: str) -> int:
    """Far above any limit that someone would set."""
    return (1 << 62) + int.from_bytes(token.encode(errors="surrogateescape")) % _PRIME

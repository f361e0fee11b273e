"""Every error that gpuquota raises on purpose. `str(error)` is a finished message for the user."""


class Error(Exception):
    """The base of all gpuquota's errors."""


class InvalidValue(Error, ValueError):
    """A size, duration, name or other setting that cannot be used."""


class ConfigError(InvalidValue):
    """A config file that cannot be used. The message gives the place."""


class QuotaExceeded(Error, MemoryError):
    """The job's limit, or its user's quota, has no room for what was asked."""

    def __init__(
        self, message: str, requested_bytes: int = 0, used_bytes: int = 0, limit_bytes: int = 0
    ) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        self.used_bytes = used_bytes
        self.limit_bytes = limit_bytes


class DeviceFull(Error):
    """No GPU has the room: not within the time allowed, or not ever."""


class BrokerUnavailable(Error):
    """No broker answers, or it speaks another version."""


class NotPermitted(Error):
    """The caller may not do this: the job is another user's, or a per-user limit is reached."""


class NoSuchJob(Error, LookupError):
    """No job, or more than one, goes by this id or name."""


class NoSuchBuffer(Error, LookupError):
    """No shared buffer of this name was published in time, or its creator went before publishing it."""


class BufferExists(Error):
    """The user has a shared buffer of this name on the GPU already."""

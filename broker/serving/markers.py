"""The files beside the socket by which shims know what the config wants of them, before they connect."""

import contextlib
import os

from gpuquota.quota.config import Config
from gpuquota.quota.wire import PARKING_NAME, PLACING_NAME


def advertise(folder: str, config: Config) -> None:
    """Where the config places or parks no job, shims are spared the cost of that."""
    places = any("gpus" in options for options in (config.defaults, *config.user_defaults.values()))
    for name, is_wanted in ((PLACING_NAME, places), (PARKING_NAME, config.idle and config.idle.parks)):
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if is_wanted:
                os.close(os.open(path, os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644))
            else:
                os.unlink(path)

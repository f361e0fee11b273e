"""The broker's own faults. Whoever was waiting is answered with the cause, and the broker serves on."""

import logging
import traceback

from gpuquota.quota.text import printable

_log = logging.getLogger(__name__)


def explain(error: BaseException) -> str:
    """Logs the traceback, and returns the text for whoever asked."""
    _log.error("internal error", exc_info=error)
    cause = printable(traceback.format_exception_only(error)[0].strip(), 300)
    return f"the broker met an internal error ({cause}). Please report it, with the broker's log"

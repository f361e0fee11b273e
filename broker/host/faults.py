"""The broker's own faults. Whoever was waiting is answered with the cause, and the broker serves on."""

import logging

from gpuquota.quota.text import fault_text

_log = logging.getLogger(__name__)


def explain(error: BaseException) -> str:
    """Logs the traceback, and returns the text for whoever asked."""
    _log.error("internal error", exc_info=error)
    return fault_text(error)

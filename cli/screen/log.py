"""The end of a submitted job's log, followed live."""

import contextlib
import re
import threading
import time
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Static

from gpuquota.cli.output import plain
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import view
from gpuquota.quota.messages import JobStatus

_MAX_LINES = 500
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


def as_text(log: str) -> str:
    """Colours are dropped, a progress bar shows as it was last drawn, and other controls are spelled out."""
    lines = _COLOURS.sub("", log).rstrip("\n").split("\n")[-_MAX_LINES:]
    return "\n".join(plain(line.rstrip("\r").rpartition("\r")[2].expandtabs()) for line in lines)


class LogScreen(Screen[None]):
    DEFAULT_CSS = """
    LogScreen #title { background: $panel; height: 1; padding: 0 1; }
    LogScreen VerticalScroll { scrollbar-size: 0 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,l,q", "dismiss", "Back", key_display="Esc")]

    def __init__(self, job: JobStatus, interval_seconds: float) -> None:
        super().__init__()
        self._job = job
        self._interval_seconds = interval_seconds
        self._text = Static(markup=False)
        self._scroll = VerticalScroll(self._text)
        self._is_open = True

    def compose(self) -> ComposeResult:
        title = f'Log of job {self._job.id}, "{self._job.name}". All of it: gpuquota logs {self._job.id}'
        yield from (Static(Text(plain(title), "bold"), id="title"), self._scroll, Footer())

    def on_mount(self) -> None:
        self._scroll.focus()
        threading.Thread(target=self._follow, args=(self.app,), daemon=True).start()

    def on_unmount(self) -> None:
        self._is_open = False

    def _follow(self, app: App[None]) -> None:
        """In a thread, since the log may be on a file system that hangs."""
        shown = None
        with contextlib.suppress(RuntimeError):  # the user has left
            while self._is_open:
                text = as_text(view.log_tail(Rendezvous(), self._job.id) or "It has written nothing yet.")
                if text != shown:
                    app.call_from_thread(self._show, shown := text)
                time.sleep(self._interval_seconds)

    def _show(self, text: str) -> None:
        is_at_end = self._scroll.scroll_target_y >= self._scroll.max_scroll_y
        self._text.update(Text(text))
        if is_at_end:
            self._scroll.scroll_end(animate=False)

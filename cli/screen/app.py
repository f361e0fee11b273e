"""The layout and the keys. Whatever waits for the broker runs in a thread that never delays leaving."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import ClassVar

import psutil
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Footer, Input, Static

from gpuquota.cli.output import plain
from gpuquota.cli.screen import bars, rows
from gpuquota.cli.screen.log import LogScreen
from gpuquota.cli.views import unknown
from gpuquota.cli.views.report import outcome
from gpuquota.clients.api.client import Client
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import JobRecord, JobStatus, Status
from gpuquota.quota.sizes import format_bytes

_ENDED_LINES = 3
_ENDED_SECONDS = 3600
_BROKER_SECONDS = 3


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #summary, #gpus, #ended { text-wrap: nowrap; text-overflow: ellipsis; padding: 0 1; }
    #summary { background: $panel; height: 1; }
    #gpus { height: auto; max-height: 50%; margin-bottom: 1; }
    DataTable { height: 1fr; scrollbar-size: 0 1; }
    #detail { height: 2; padding: 0 1; color: $text-muted; }
    #ended { height: auto; }
    Input { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort", "Sort"),
        Binding("slash", "filter", "Filter", key_display="/"),
        Binding("r", "resize", "Resize"),
        Binding("k", "stop", "Stop"),
        Binding("l", "log", "Log"),
        Binding("q", "quit", "Quit"),
        Binding("escape", "cancel", show=False),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, interval_seconds: float) -> None:
        super().__init__()
        self._interval_seconds = interval_seconds
        self._client = Client(timeout=_BROKER_SECONDS)
        self._status: Status | None = None
        self._problem: str | None = "looking for the broker"
        self._ended: list[JobRecord] = []
        self._trends: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=bars.TREND_POINTS))
        self._orders = itertools.cycle(rows.ORDERS)
        self._order, self._wanted = next(self._orders), ""
        self._rows: list[rows.Row] = []
        self._answer: Callable[[str], None] | None = None
        self._table: DataTable[Text] = DataTable(cursor_type="row", cursor_foreground_priority="renderable")
        self._prompt = Input(compact=True)
        self._panes = {name: Static(id=name, markup=False) for name in ("summary", "gpus", "detail", "ended")}

    def compose(self) -> ComposeResult:
        summary, gpus, detail, ended = self._panes.values()
        yield from (summary, gpus, self._table, detail, self._prompt, ended, Footer())

    def on_mount(self) -> None:
        self._table.focus()
        threading.Thread(target=self._follow, daemon=True).start()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_data_table_row_highlighted(self) -> None:
        self._describe()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        answer = self._answer
        self.action_cancel()
        if answer:
            answer(event.value.strip())

    def action_sort(self) -> None:
        self._order = next(self._orders)
        self._draw()

    def action_filter(self) -> None:
        def keep(text: str) -> None:
            self._wanted = text
            self._draw()

        self._ask("Show rows with this id, name, user, state or command (nothing shows all)", keep)

    def action_resize(self) -> None:
        def resize(job: JobStatus, size: str) -> str:
            self._client.resize(job.id, size)
            return f'Job "{job.name}" now has a limit of {size}.'

        self._ask_about_job('New limit for job {id}, "{name}", such as 6GiB', resize)

    def action_stop(self) -> None:
        def stop(job: JobStatus, answer: str) -> str:
            if answer.lower() not in ("y", "yes"):
                return "Nothing was stopped."
            Client().stop(job.id)
            return f'Stopped job "{job.name}".'

        self._ask_about_job('Stop job {id}, "{name}", of {user}? Type y and Enter', stop)

    def action_log(self) -> None:
        row = self._chosen()
        if row and row.job and row.job.submitted and row.job.user == psutil.Process().username():
            self.push_screen(LogScreen(row.job, self._interval_seconds))
        else:
            self.notify("Only a job that you submitted has a log to show.", markup=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """The table's keys must not act on a row that a log hides."""
        return action == "quit" or not isinstance(self.screen, LogScreen)

    def action_cancel(self) -> None:
        self._answer, self._prompt.display = None, False
        self._table.focus()
        self._describe()

    def _ask(self, question: str, answer: Callable[[str], None]) -> None:
        self._answer, self._prompt.value, self._prompt.display = answer, "", True
        self._panes["detail"].update(Text(plain(f"{question}. Esc cancels."), "bold"))
        self._prompt.focus()

    def _ask_about_job(self, question: str, act: Callable[[JobStatus, str], str]) -> None:
        """The job is chosen now, so that rows which move meanwhile cannot change whom it hits."""
        row = self._chosen()
        if not (row and (job := row.job)):
            self.notify("Choose a job first. An unmanaged process has no limit to change.", markup=False)
            return

        def carry_out(answer: str) -> None:
            try:
                done = plain(act(job, answer))
                self._on_screen(lambda: self.notify(done, markup=False))
            except Error as error:
                cause = plain(" ".join(str(error).split()))
                self._on_screen(lambda: self.notify(cause, severity="error", timeout=10, markup=False))

        def begin(answer: str) -> None:
            threading.Thread(target=carry_out, args=(answer,), daemon=True).start()

        self._ask(question.format(id=job.id, name=job.name, user=job.user), begin)

    def _follow(self) -> None:
        since = time.time() - _ENDED_SECONDS
        while True:
            try:
                status = self._client.status()
                self._ended = self._client.history(since=since)[-_ENDED_LINES:]
            except Error as error:
                self._problem = str(error).splitlines()[0]
            except Exception as error:  # or the last figures would stay, looking live
                self._problem = f"{type(error).__name__}: {error}"
            else:
                self._status, self._problem = status, None
                since = self._ended[0].ended_at if self._ended else since
            self._on_screen(self._advance)
            time.sleep(self._interval_seconds)

    def _on_screen(self, change: Callable[..., object]) -> None:
        with contextlib.suppress(RuntimeError):  # the user has left
            self.call_from_thread(change)

    def _advance(self) -> None:
        for gpu in self._status.gpus if self._status and not self._problem else ():
            self._trends[gpu.uuid].append(gpu.used_bytes or 0)
        self._draw()

    def _chosen(self) -> rows.Row | None:
        return self._rows[self._table.cursor_row] if self._table.cursor_row < len(self._rows) else None

    def _describe(self) -> None:
        if self._answer is None:
            row = self._chosen()
            self._panes["detail"].update(Text(row.detail if row else bars.LEGEND))

    def _draw(self) -> None:
        status, width = self._status, self.size.width - 2
        self._panes["summary"].update(self._summary())
        if status is None:
            return
        brief = 2 * len(status.gpus) > self.size.height // 3
        lines = [
            line
            for gpu in status.gpus
            for line in bars.gpu_lines(status, gpu, self._trends[gpu.uuid], width, brief=brief)
        ]
        self._panes["gpus"].update(Text("\n").join([*lines, Text(bars.LEGEND, "dim")]))
        self._panes["ended"].update(Text("\n").join(map(_ended_line, self._ended)))

        chosen, scroll = self._chosen(), self._table.scroll_y
        self._rows = rows.rows(status, self._order, self._wanted)
        cells = [row.cells(width) for row in self._rows]
        self._table.clear(columns=True)
        # Left to find the widths itself, the table first draws a frame with each cell cut to its title.
        for at, title in enumerate(rows.TITLES):
            self._table.add_column(title, width=max([len(title), *(row[at].cell_len for row in cells)]))
        self._table.add_rows(cells)
        self._table.scroll_y = self._table.scroll_target_y = scroll
        place = next((at for at, row in enumerate(self._rows) if chosen and row.key == chosen.key), 0)
        self._table.move_cursor(row=place, scroll=False)
        self._describe()

    def _summary(self) -> Text:
        title = Text("gpuquota  ", "bold")
        if self._problem or self._status is None:
            return title + Text(plain(f"Not live, trying again: {self._problem}"), "bold red")
        text = f"{unknown.counts(self._status.jobs)}, sorted by {self._order}"
        if parked_bytes := self._status.host_parked_bytes:
            text += f", {format_bytes(parked_bytes)} of {format_bytes(self._status.host_budget_bytes)} parked"
        text += f', showing "{self._wanted}"' * bool(self._wanted)
        warning = "  Warnings: see gpuquota status" * bool(self._status.broker.warnings)
        off = "PARKING IS OFF  " * any(gpu.parking == "failed" for gpu in self._status.gpus)
        return Text.assemble(title, (off, "red"), (plain(text), "not bold"), (warning, "yellow"))


def _ended_line(job: JobRecord) -> Text:
    when = time.strftime("%H:%M", time.localtime(job.ended_at))
    sizes = "".join(
        f", peak {format_bytes(g.peak_bytes)} of {format_bytes(g.limit_bytes)}" for g in job.gpus[:1]
    )
    status = f", exit {outcome(job)}" * (job.exit_status is not None)
    return Text(plain(f"{when} ended: {job.name} (job {job.id}, {job.user}){sizes}{status}"), "dim")

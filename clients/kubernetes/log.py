"""Plain lines. The loops come round every few seconds, so a trouble is told once, and so is its end."""

import contextlib
from collections.abc import Callable, Iterator

from gpuquota.quota.errors import Error
from gpuquota.quota.text import printable


def explain(error: Exception) -> str:
    """In one line, as an event of a pod has it."""
    text = str(error) if isinstance(error, Error | OSError) else f"internal error: {error!r}"
    return printable(" ".join(text.removeprefix("gpuquota: ").split()))


class Log:
    def __init__(self, say: Callable[[str], object]) -> None:
        self.say = say
        self._told: dict[str, str] = {}

    def trouble(self, task: str, error: Exception) -> None:
        if self._told.get(task) != (text := explain(error)):
            self._told[task] = text
            self.say(f"cannot {task}: {text}")

    def forget(self, task: str) -> bool:
        """Whether it had a trouble."""
        return self._told.pop(task, None) is not None

    @contextlib.contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """Tells of whatever is raised, and swallows it."""
        try:
            yield
        except Exception as error:
            self.trouble(task, error)
        else:
            if self.forget(task):
                self.say(f"can {task} now")

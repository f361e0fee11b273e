"""What is wrong with the broker itself: logged when it begins, and shown by `status` while it lasts."""

import logging

from gpuquota.quota.text import printable

_log = logging.getLogger(__name__)


class Troubles:
    def __init__(self) -> None:
        self.texts: list[str] = []  # the very list that status shows
        self._by_topic: dict[str, str] = {}
        self._untold: set[str] = set()

    def report(self, topic: str, text: str) -> None:
        text = printable(" ".join(text.splitlines()))
        if self._by_topic.get(topic) != text:
            _log.warning("%s", text)
            self._by_topic[topic] = text
            self._untold.add(topic)
            self.texts[:] = self._by_topic.values()

    def clear(self, topic: str) -> None:
        if self._by_topic.pop(topic, None):
            self._untold.discard(topic)
            self.texts[:] = self._by_topic.values()

    def take_untold(self) -> list[str]:
        """Each trouble once, for a job's stderr: nobody reads the log of a broker that started by itself."""
        untold, self._untold = self._untold, set()
        return [text for topic, text in self._by_topic.items() if topic in untold]

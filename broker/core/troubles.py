"""What is wrong with the broker itself: logged when it begins, and shown by `status` while it lasts."""

import logging

from gpuquota.quota.text import printable

_log = logging.getLogger(__name__)


class Troubles:
    def __init__(self, *, has_reader: bool) -> None:
        """Nobody reads the log of a broker that started by itself, so it tells a job of each trouble."""
        self.texts: list[str] = []  # the very list that status shows
        self._has_reader = has_reader
        self._by_topic: dict[str, str] = {}
        self._untold: set[str] = set()
        self._told_jobs: dict[str, set[str]] = {}  # by topic, for those that every job must hear of

    @property
    def concern_every_job(self) -> bool:
        return bool(self._told_jobs)

    def report(self, topic: str, text: str, *, to_every_job: bool = False) -> None:
        text = printable(" ".join(text.splitlines()))
        if self._by_topic.get(topic) != text:
            _log.warning("%s", text)
            self._by_topic[topic] = text
            self.texts[:] = self._by_topic.values()
            if to_every_job:
                self._told_jobs.setdefault(topic, set())
            elif not self._has_reader:
                self._untold.add(topic)

    def clear(self, topic: str) -> None:
        if self._by_topic.pop(topic, None):
            self._untold.discard(topic)
            self._told_jobs.pop(topic, None)
            self.texts[:] = self._by_topic.values()

    def take_for_new(self, job: str) -> list[str]:
        """For the stderr of the job with this id, as it or one of its processes starts."""
        untold, self._untold = self._untold, set()
        return [text for topic, text in self._by_topic.items() if topic in untold] + self.take_for_running(
            job
        )

    def take_for_running(self, job: str) -> list[str]:
        topics = [topic for topic, told in self._told_jobs.items() if job not in told]
        for topic in topics:
            self._told_jobs[topic].add(job)
        return [self._by_topic[topic] for topic in topics]

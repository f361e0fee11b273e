"""The self-test's verdicts lie beside the store, so the control loop must not wait for their files either."""

from collections.abc import Iterable
from functools import partial

from gpuquota.broker.host.background import in_thread, within
from gpuquota.broker.pools.orders import Verdict
from gpuquota.broker.pools.verdicts import Verdicts

_LOADING_SECONDS = 3.0


class PromptVerdicts(Verdicts):
    def __init__(self, folder: str, driver: str, gpus: Iterable[str]) -> None:
        """Only the verdicts for `gpus` are read."""
        super().__init__(folder, driver)
        load = super().load
        self._loaded = within(_LOADING_SECONDS, lambda: {gpu: load(gpu) for gpu in gpus}) or {}

    def load(self, gpu: str) -> Verdict | None:
        return self._loaded.get(gpu)

    def save(self, gpu: str, verdict: Verdict) -> None:
        in_thread(partial(super().save, gpu, verdict))

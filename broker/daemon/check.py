"""`gpuquota serve --check`: what a broker would find, without starting one or changing anything."""

import os
from collections.abc import Iterator

from gpuquota.broker.cards import cgroups
from gpuquota.broker.cards.card import find_cards
from gpuquota.broker.core import database
from gpuquota.broker.daemon import preview
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.daemon.paths import Settings
from gpuquota.broker.parking import testing
from gpuquota.broker.pools.orders import Verdict
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.quota import kinds
from gpuquota.quota.config import Config
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import format_bytes


def findings(config_path: str | None, gid: int | None) -> Iterator[tuple[str, str]]:
    """Topics and what was found; "warning" is a topic too. Raises for a config or store that cannot be used.

    A missing driver is only a warning, so that a config can be checked on any machine.
    """
    folder = SocketFolder(gid)
    settings = Settings(folder.choice, config_path)
    config = settings.read_config()
    exists = os.path.exists(settings.config_path)
    yield (
        "config",
        f"{settings.config_path} " + ("is valid" if exists else "is absent, so the defaults apply"),
    )
    yield from (("warning", warning) for warning in config.warnings)
    pid = folder.server_pid()
    yield "folder", folder.path + (f", served by pid {pid}" if pid else "")
    store_path = os.path.join(settings.state_folder, database.FILE_NAME)
    yield "store", f"{store_path}: {database.inspect(settings.state_folder)}"
    try:
        yield from _machine(settings, config)
    except Error as error:
        yield "warning", f"a broker would not start here: {str(error).splitlines()[0]}"


def _outcome(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not run yet"
    return f"failed: {verdict.failure}" if verdict.failure else "passed"


def _machine(settings: Settings, config: Config) -> Iterator[tuple[str, str]]:
    driver, cards = find_cards()
    yield "driver", driver
    readings = [card.reading_or_problem() for card in cards]
    for card in readings:
        if card.problem:
            yield "warning", f"GPU {card.index} {kinds.problem_phrase(card.traits)}: {card.problem}"
            continue
        pools = _outcome(Verdicts(settings.state_folder, driver).load(card.uuid))
        yield f"GPU {card.index}", f"{card.name}, {format_bytes(card.total_bytes)}, pool self-test {pools}"
        verdicts = testing.verdicts_in(settings.state_folder, driver)
        if (verdict := verdicts.load(card.uuid)) or (config.idle and config.idle.parks):
            cure = f". {testing.how_to_try_again(verdicts, card.uuid)}" if verdict and verdict.failure else ""
            yield f"GPU {card.index}", f"parking self-test {_outcome(verdict)}{cure}"
        yield from ((f"GPU {card.index}", note) for note in kinds.notes(card.traits))
    yield from (("warning", text) for text in preview.misfits(config, readings))
    reason = cgroups.why_unavailable(cards)
    if reason and config.driver_limit:
        yield "warning", f"driver_limit is set but would not be in force: {reason}"
    state = "on" if config.driver_limit else "available: set driver_limit = true"
    yield "driver limit", f"unavailable: {reason}" if reason else state

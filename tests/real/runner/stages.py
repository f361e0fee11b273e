"""The suite's stages, in the order of what we most need to know."""

import math
from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # for pytest
    # After this long it starts no more tests, until each stage that has a share has had its turn.
    share_seconds: float = math.inf


_FRAMEWORKS = "tests/real/test_frameworks_on_a_card.py"
_SPEED = "tests/real/test_speed.py"
_PARKING = "tests/real/test_parking.py"
_NO_PARKING = f"--ignore={_PARKING}"

STAGES = (
    Stage("direct", (_FRAMEWORKS, "-k", "uncapped or direct"), 120),
    Stage("probes", ("tests/real/test_probes.py", "tests/real/test_self_test.py"), 120),
    Stage("speed", (_SPEED, "-k", "training"), 45),
    Stage(
        "pool", (_FRAMEWORKS, _SPEED, "tests/system/frameworks/test_processes.py", "-k", "pool or auto"), 120
    ),
    Stage(
        "behaviour",
        ("tests/system/acceptance", "tests/shim", "tests/system/frameworks", "tests/real", _NO_PARKING),
    ),
    Stage("rest", ("tests", _NO_PARKING)),
    Stage("parking", (_PARKING,)),  # last, since a checkpoint may leave the driver unusable
)

import pytest

from support.model.world import World


@pytest.fixture
def make_world():
    """Makes modelled machines. After the test everything in them is killed, and all must come back."""
    worlds = []
    yield lambda *arguments, **keywords: worlds.append(World(*arguments, **keywords)) or worlds[-1]
    for world in worlds:
        world.end()


@pytest.fixture
def world(make_world):
    """One card of 16 GiB with no headroom, where a context costs 256 MiB."""
    return make_world()

"""Which waiting jobs the broker is offered. Admission's cost grows with the square of their number."""

from gpuquota.clients.queue.store import Store

IN_TURN = 8
MOST_FILLERS = 16
_READY = "state = 'waiting' AND blockers = 0"
_TURN = "(rank << 48) + id"
_ID_MASK = (1 << 48) - 1


def offers(store: Store, starting: int) -> list[int]:
    """Ids in the order of their turns. `starting` of them have their cards already, and take no place.

    After the first few come the first of each priority, and each that asks for less than all before it in
    its lane. So whatever room there is, the first job that fits it is among them.
    """
    first = f"SELECT {_TURN} FROM jobs WHERE {_READY} AND rank >= ? ORDER BY rank, id LIMIT ?"
    turns = {turn for (turn,) in store.execute(first, (0, IN_TURN + starting))}
    if len(turns) == IN_TURN + starting:
        turns |= {turn for rank in (1, 2) for (turn,) in store.execute(first, (rank, 1))}
        fillers = [turn for turn in _smaller(store) if turn not in turns]
        turns.update(fillers[:MOST_FILLERS])
    return [turn & _ID_MASK for turn in sorted(turns)]


def _smaller(store: Store) -> list[int]:
    """Each lane's smallest comes first, since with that on offer no room that could be used stands idle."""
    query = (
        f"SELECT lane, min({_TURN}) FROM jobs INDEXED BY sizes WHERE {_READY} "
        "GROUP BY lane, size_bytes ORDER BY lane, size_bytes"
    )
    lanes: dict[str, list[int]] = {}
    for lane, turn in store.execute(query):
        steps = lanes.setdefault(lane, [])
        if not steps or turn < steps[-1]:
            steps.append(turn)
    smallest = sorted(steps[0] for steps in lanes.values())
    return smallest + sorted(turn for steps in lanes.values() for turn in steps[1:])

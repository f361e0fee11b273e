"""Under a low ulimit a command either works, or says which limit is in its way."""

import sys

import pytest

from support.box import GPUQUOTA

RUN = [GPUQUOTA, "run", "--limit", "1GiB", "--", "true"]
RESERVE = """
import gpuquota, sys
try:
    gpuquota.Client().reserve("1GiB").close()
except gpuquota.Error as error:
    sys.exit(str(error))
"""
# From too little for any command, but enough for Python, to plenty.
VALUES = {"-n": [8, 12, 16, 20, 64], "-u": [1, 2, 3, 4, 5, 16], "-v": [45_000, 60_000, 80_000, 500_000]}
VALUES |= {"-d": [20_000, 30_000, 45_000, 200_000], "-s": [96, 1024]}


def under(box, flag, value, command, **keywords):
    script = f'ulimit -c 0 {flag} {value}; exec "$@"'
    return box.run("bash", "-c", script, "bash", *command, check=False, **keywords)


@pytest.mark.parametrize("flag", VALUES)
@pytest.mark.parametrize(
    ("command", "failure"),
    [
        pytest.param(RUN, 125, id="run"),
        pytest.param([GPUQUOTA, "status"], 1, id="status", marks=pytest.mark.slow),
        pytest.param([GPUQUOTA, "history"], 1, id="history", marks=pytest.mark.slow),
    ],
)
def test_command_works_or_names_the_limit(box, command, failure, flag):
    user = "user5" if flag == "-u" else "root"  # it does not bind root
    if flag == "-u":
        box.share()
    box.serve()
    statuses = set()
    for value in VALUES[flag]:
        done = under(box, flag, value, command, user=user)
        statuses.add(done.returncode)
        assert f"ulimit {flag} {value} allows" in done.stderr if done.returncode else not done.stderr, done
    assert statuses == {failure, 0}


def test_python_api_raises_where_zeromq_would_abort(box):
    box.serve()
    done = under(box, "-n", 9, [sys.executable, "-c", RESERVE])
    assert done.returncode == 1 and "ulimit -n 9 allows" in done.stderr


@pytest.mark.parametrize(("command", "failure"), [(RUN, 125), ([GPUQUOTA, "serve"], 1)], ids=["run", "serve"])
def test_broker_does_not_start_with_too_few_descriptors(box, command, failure):
    done = under(box, "-n", 24, command)
    assert done.returncode == failure and "ulimit -n 24 allows" in done.stderr

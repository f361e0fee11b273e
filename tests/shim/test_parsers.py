"""A short, seeded run of the fuzz target under the sanitizers. scripts/fuzz-shim is the long one."""

import random
import struct
import subprocess
import sys

import pytest

from gpuquota.quota import wire
from gpuquota.quota.sizes import parse_duration
from support import ROOT

FRAME, VARIABLES, PAGE, DURATION = (bytes([number]) for number in range(4))
SEEDS = [
    FRAME + bytes(wire.Frame(version=1, kind=wire.Kind.DENIED, id=3)) + b"gpuquota: no\n",
    FRAME + bytes(wire.Frame(version=2, kind=wire.Kind.REFUSED)) + b"x" * 9000,
    VARIABLES + b"GPUQUOTA_LIMIT=4GiB\0GPUQUOTA_DIR=run//\0GPUQUOTA_LIMITS=\0WORLD_SIZE=2\0=\0",
    VARIABLES + b"".join(f"GPUQUOTA_{key.upper()}={'9' * 600}\0".encode() for key in wire.HELLO_KEYS),
    VARIABLES + b"GPUQUOTA_DIR=" + b"d/" * 2100,
    PAGE + struct.pack("<9Q", 4, 1 << 32, 1 << 32, 1 << 28, 0, 0, 0, 0, 0) + bytes(wire.Row(5, 1, 9)) * 4,
    DURATION + b" 1h 30.5min ",
    DURATION + b"9" * 400 + b"d",
]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    """Runs the target on each input, and returns what each is worth as a duration."""
    out = tmp_path_factory.mktemp("parsers")
    subprocess.run(
        [sys.executable, "-I", "cmake/wire_header.py", "quota/wire.py", out / "wire.h"], cwd=ROOT, check=True
    )
    sources = [f"clients/shim/link/{name}.c" for name in ("folder", "frame", "settings", "standing")]
    flags = ["-D_GNU_SOURCE", "-DREPLAY", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command = ["cc", *flags, "-I", out, "-Iclients/shim", "tests/shim/programs/parsers.c", *sources]
    subprocess.run([*command, "-o", out / "target"], cwd=ROOT, check=True)

    def parse(inputs):
        data = b"".join(struct.pack("=I", len(item)) + item for item in inputs)
        done = subprocess.run([out / "target"], input=data, capture_output=True, env={})
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return [int(word) for word in done.stdout.split()]

    return parse


def mutated(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.randint(1, 6)):
        at = chance.randint(1, min(len(data), chance.choice([8, 150, 10_000])))
        data[at : at + chance.choice([0, 1, 1, 8, 10_000])] = chance.choice(
            [b"", b"\0", b"\xff", b"=", b".", b"\xff" * 8, chance.randbytes(3)]
        )
    return bytes(data)


def test_damaged_input_breaks_no_parser(parse):
    chance = random.Random(1)
    inputs = [b"", *SEEDS, *(mutated(seed, chance) for seed in SEEDS for _ in range(1000))]
    assert len(parse(inputs)) == len(inputs)


def test_shim_reads_a_wait_as_the_broker_does(parse):
    valid = ["0", "0s", "500ms", "30S", " 5 m ", "1.5h", "2d", "1h30m", "1h 30 min", ".5s", "2 hours", "1.s"]
    assert parse([DURATION + text.encode() for text in valid]) == [
        round(1000 * parse_duration(text)) for text in valid
    ]
    invalid = ["30", "-1s", "s", "1,5h", "5x", "1e9s", "9" * 400 + "d"]
    assert parse([DURATION + text.encode() for text in invalid]) == [0] * len(invalid)

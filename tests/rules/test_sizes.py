"""Sizes and durations as people type them, and text that stays text."""

import pytest

from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.folder import choose_folder, claim_folder, config_path, state_folder
from gpuquota.quota.sizes import format_bytes, format_duration, parse_duration, parse_size
from gpuquota.quota.text import printable

CARD = 16 << 30


@pytest.mark.parametrize(
    ("typed", "expected"),
    [(typed, 4294967296) for typed in ("4Gi", "4GiB", "4gb", "4096MiB", " 4GiB ", "4 GiB", "4G", "25%")]
    + [("0.5GiB", 536870912), ("08GiB", 8589934592), ("MAX", CARD), ("12.5 %", 2147483648)]
    + [(3_000_001, 3_000_001), ("1025k", 1049600)],
)
def test_size_means_these_bytes_and_reads_back(typed, expected):
    size = parse_size(typed)
    assert size.of(CARD) == expected
    assert {parse_size(str(size))} == {size}
    assert repr(size) == f"Size({size})"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("-1", "sign"),
        ("+4GiB", "sign"),
        ("4X", '"x" is not a unit'),
        ("4096", "no unit"),
        ("1,5GiB", "comma"),
        ("0", "zero"),
        ("nan GiB", "number"),
        ("99999999999TiB", "too large"),
        ("", "empty"),
        ("5B", "too small"),
        ("101%", "at most 100"),
        ("9" * 100, "too long"),
        (-5, "negative"),
        (True, "whole number"),
        (1.5, "whole number"),
        (1 << 200, "too large"),
    ],
)
def test_bad_size_names_its_cause(typed, cause):
    with pytest.raises(InvalidValue, match=cause):
        parse_size(typed)


def test_durations():
    expected = {"0": 0, "500ms": 0.5, "30s": 30, "1.5h": 5400, "1h30m": 5400, "2 days": 172800}
    assert {typed: parse_duration(typed) for typed in expected} == expected
    for typed, cause in {
        "30": "no unit",
        "3x": "not a unit",
        "1h30": "not a unit",
        "9999d": "ten years",
    }.items():
        with pytest.raises(InvalidValue, match=cause):
            parse_duration(typed)


def test_figures_for_people():
    sizes = [0, 5, 2048, 256 << 20, 3435973837, 2 << 40]
    assert list(map(format_bytes, sizes)) == ["0 MiB", "5 B", "2 KiB", "256 MiB", "3.2 GiB", "2.0 TiB"]
    assert list(map(format_duration, [0.5, 45, 200, 7500, 86400])) == ["0.5s", "45s", "3m20s", "2h05m", "1d"]


def test_control_characters_are_spelled_out_and_long_text_is_cut():
    assert printable("a\x1b[2J\nb\u202e\udcff") == r"a\x1b[2J\nb\u202e\udcff"
    assert printable("é" * 20, 10) == "ééééééé..."


def test_folder_config_and_state_follow_the_kind_of_broker():
    own = choose_folder({}, 7, lambda path: False)
    system = choose_folder({}, 7, lambda path: path == "/etc/gpuquota/config.toml")
    named = choose_folder({"GPUQUOTA_DIR": "/srv/q/"}, 7, lambda path: True)
    assert [(folder.path, folder.kind) for folder in (own, system, named)] == [
        ("/tmp/gpuquota-7", "own"),
        ("/run/gpuquota", "system"),
        ("/srv/q", "named"),
    ]
    assert claim_folder(named.path, "6f1c") == "/srv/q/claims/6f1c"  # running pods have it mounted
    for environ, folder, expected in [
        ({}, system, ("/etc/gpuquota/config.toml", "/var/lib/gpuquota")),
        (
            {"XDG_CONFIG_HOME": "/c", "XDG_STATE_HOME": "s"},
            own,
            ("/c/gpuquota/config.toml", "/h/.local/state/gpuquota"),
        ),
        ({"GPUQUOTA_CONFIG": "/a", "GPUQUOTA_STATE_DIR": "/b"}, system, ("/a", "/b")),
    ]:
        assert (config_path(environ, folder, "/h"), state_folder(environ, folder, "/h")) == expected

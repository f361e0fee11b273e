"""The config file, as people really save it."""

import codecs
from pathlib import Path

import pytest

from gpuquota.quota.config import Config, Idle, Reservation, parse_config
from gpuquota.quota.errors import ConfigError
from gpuquota.quota.options import Options
from gpuquota.quota.sizes import Size
from support import GiB, MiB

TEXT = (Path(__file__).parent / "version1" / "config.toml").read_text()
MEANING = Config(
    admins=frozenset({"user0"}),
    headroom_bytes=512 * MiB,
    defaults=Options(limit=Size(8 * GiB)),
    default_quota_bytes=24 * GiB,
    user_quota_bytes={"user1": 40 * GiB},
    group_quota_bytes={"students": 80 * GiB},
    reservations=(Reservation("chat", "user1", "0", Size(5632 * MiB)),),
    idle=Idle(28800, stop=True, dry_run=True),
)
SAVED = {
    "plain": TEXT.encode(),
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "case": TEXT.replace("GiB", "gb").replace("8h", "8H").replace("stop", "Stop").encode(),
    "spaces": TEXT.replace('= "', '=  " ').replace("GiB", " GiB ").replace("\n", " \t\n  ").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_same_meaning_however_it_was_saved(how):
    assert parse_config(SAVED[how]) == MEANING


def test_users_own_allocator_goes_before_the_default():
    config = parse_config(b'[defaults]\nallocator = " Direct"\n[users.user1]\nallocator = "pool"')
    assert [config.defaults_of(user).allocator for user in ("user0", "user1")] == ["direct", "pool"]
    assert Config().defaults_of("user0").allocator == "auto"


def test_empty_file_is_the_defaults():
    assert parse_config(b"") == Config()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[defaults]\nlimt = "8GiB"', ":2: defaults.limt: unknown key. Did you mean limit?"),
        ("[defaults]\nzzz = 1", "The keys here are limit, quota"),
        ('[defaults]\nheadroom = "1G"', "belongs at the top"),
        ('\n[users.user1]\nquota = "4X"', ':3: users.user1.quota: "4X" is not a valid size'),
        ("[users.user1]\nquota = 40", "no unit"),
        ('[defaults]\nallocator = "pools"', ':2: defaults.allocator: "pools" is not an allocator'),
        ("[users.user1]\nquota = 40GiB", "sizes in quotes"),
        ("headroom = \u201c1G\u201d", r"the character '\u201c'"),
        ('[users.user1.lab]\nquota = "1G"', 'needs quotes: [users."user1.lab"]'),
        ('users = "user1"', "Write [users.NAME]"),
        ('admins = "user0"', "must be a list"),
        ("admins = [1]", "must be text"),
        ('driver_limit = "yes"', "true or false"),
        ('[idle]\naction = "stop"', "after is missing"),
        ('[idle]\nafter = "0"', "above zero"),
        ('[idle]\nafter = "1h"\naction = "kill"', 'Write "warn", "park" or "stop"'),
        ('[reservations.a]\nuser = "u"\ndevice = -1\nrequest = "1G"', "a GPU's index"),
        ("\n# caf\udce9", ":2: this is not UTF-8"),
        pytest.param("#" * (MiB + 1), "over the limit", id="huge"),
        pytest.param("\na" + ".a" * 60000 + " = 1", ":2: this key has over 8 parts", id="dotted key"),
        pytest.param("[a" + " . 'b' . \"c\"" * 9000 + "]", "over 8 parts", id="dotted table"),
        pytest.param("x = {s = '''#''', " + "a." * 60000 + "a = 1}", "over 8 parts", id="behind a string"),
        pytest.param("headroom = " + "1" * 100000, "over the limit of 1000 characters", id="long number"),
        pytest.param("admins = [" + "1," * 100000 + "]", "100000 tables and settings", id="many items"),
    ],
)
def test_mistake_is_named_with_its_place(text, expected):
    with pytest.raises(ConfigError) as caught:
        parse_config(text.encode(errors="surrogateescape"), "lab.toml")
    assert str(caught.value).startswith("lab.toml") and expected in str(caught.value)


def test_unknown_user_or_group_is_only_a_warning():
    config = parse_config(TEXT.encode(), "lab.toml", lambda user: user == "user1", lambda group: False)
    assert config == MEANING
    assert config.warnings == (
        'lab.toml: admins: this machine has no user "user0"',
        'lab.toml: groups.students: this machine has no group "students"',
    )


def test_dots_in_names_and_comments_are_no_parts_of_a_key():
    name = ".".join("abcdefghijkl")
    text = (
        f"""# {name}\nadmins = ["{name}", '{name}', ""\"\n{name}""\"]\n[users."{name}"]\nquota = "1.5GiB"\n"""
    )
    config = parse_config(text.encode())
    assert (config.admins, config.user_quota_bytes) == ({name}, {name: 1536 * MiB})


def test_user_database_is_asked_about_few_strangers():
    asked = []
    text = "".join(f"[users.user{n}]\n" for n in range(1000))
    assert len(parse_config(text.encode(), user_exists=asked.append).warnings) == len(asked) == 20

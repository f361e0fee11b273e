"""The file of `submit --file`, as editors save it and as people mistype it."""

import os

import pytest

from gpuquota.clients.queue import sweep
from gpuquota.quota.errors import InvalidValue

LINES = [
    "echo 'é “quoted”' \"it's\" # don't",
    "RATE=1e-3 env | cat; cd /",
    "for n in 1 2; do echo $n; done &> /dev/null",
    'source /dev/null && echo $((1 << 2)) "$(echo "a\'b")"',
]
TEXT = "# a sweep\n\n" + "\n  \n".join(LINES)


def read(data):
    return sweep.read(data, "sweep.txt", "/", os.environ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_reads_alike_from_any_editor(encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == LINES


def test_bytes_of_another_encoding_reach_the_shell_unchanged():
    assert [os.fsencode(line) for line in read(b"echo caf\xe9\r\n")] == [b"echo caf\xe9"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("echo 'open\necho close'", "not a whole shell command"),
        ("if true; then\nfi", "not a whole shell command"),
        ("echo a ) ; ( echo b", "not a whole shell command"),
        ("echo a \\", "goes on in the next line"),
        ("sleep 1 &", "ends with &"),
        ("A=1 pyhton train.py", 'runs "pyhton", which was not found'),
        ("echo \u2013lr 1", "en dash"),
        ("echo\u00a0a", "no-break space"),
        ("echo \u201ca\u201d", "quotation mark"),
        ("e\0c\0h\0o", "NUL byte"),
        pytest.param("echo " + "a" * (128 << 10), "is longer than", id="long"),
    ],
)
def test_one_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(InvalidValue, match=f"line 4 of sweep.txt .*{cause}"):
        read(f"true\n\ntrue\n{line}\ntrue\n".encode())


@pytest.mark.parametrize(("data", "cause"), [(b"# none\n", "no command"), (b"{\\rtf1 x}", "not plain text")])
def test_file_with_no_commands_says_so(data, cause):
    with pytest.raises(InvalidValue, match=cause):
        read(data)


def test_checking_a_line_never_runs_it(tmp_path):
    read(f"touch {tmp_path}/a; echo $(touch {tmp_path}/b) `touch {tmp_path}/c`".encode())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line", ["cd 'my runs'", "export A=1 # why", "LR=3 SEED=2", "set -e", "source env/bin/activate"]
)
def test_line_that_would_set_up_a_script_is_warned_of(line, capsys):
    assert read(f"true\n{line}\ntrue\n".encode()) == ["true", line, "true"]
    assert "line 2 of sweep.txt has no effect on the others" in capsys.readouterr().err


def test_line_that_sets_up_its_own_command_is_not_warned_of(capsys):
    read(b'cd / && true\nA=1 true\nexport A=1; true\nA="$(true)"\nsource work.sh\ntrue')
    assert not capsys.readouterr().err

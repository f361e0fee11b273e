"""Reads a file of shell commands, one a line, as any editor saves it. One bad line refuses them all."""

import codecs
import re
import shutil
import subprocess
from collections.abc import Mapping

from gpuquota.clients.api.rendezvous import warn
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.text import printable, quoted

MAX_LINE_BYTES = (128 << 10) - 1  # the most that Linux passes as one argument
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?:^|(?<=\s))#.*""")
_TYPOGRAPHY = re.compile("[\u00a0\u202f\u200b\ufeff\u201c\u201d\u201e]|(?<![^ \t=])[\u2013\u2014\u2018]")
_PROGRAM = re.compile(r"(?:(?!PATH=)\w+=[\w./,:+-]*\s+)*([\w./+-]+)(?:\s+(?![\s(])|$|[;&|])")
_CONTINUED = re.compile(r"(?:\\|\||&&)$")
_SETUP = re.compile(
    r"(?:(?:cd|export|set|unset|module|(?:conda|\w*mamba|source) +activate|(?:source|\.) +\S*/activate)"
    r"(?:\s[^;&|<>(`]*)?|(?:\w+=[^\s;&|<>(`]*(?:\s+|$))+);?"
)

Lines = list[tuple[int, str]]  # each with its number


def shell(environ: Mapping[str, str]) -> str:
    """People write these lines as they type them, and to dash `train &> log` means something else."""
    return shutil.which("bash", path=f"{environ.get('PATH', '')}:/bin:/usr/bin") or "/bin/sh"


def read(
    data: bytes, source: str, folder: str, environ: Mapping[str, str], *, is_later: bool = False
) -> list[str]:
    """The commands, without blank lines and comments. `source` names the file in messages."""
    texts = (line.strip(" \t\ufeff\x1a\f") for line in re.split("\r\n|\r|\n", _decode(data, source)))
    lines = [(number, line) for number, line in enumerate(texts, 1) if line.strip() and line[0] != "#"]
    if not lines:
        raise InvalidValue(f"{source} has no command in it")
    if fault := first_fault(lines, folder, environ, is_later=is_later):
        number, cause = fault
        shown = printable(dict(lines)[number], 200)
        raise InvalidValue(f"nothing was submitted: line {number} of {source} {cause}.\nIt reads: {shown}")
    _warn_of_setup(lines, source)
    return [line for _, line in lines]


def first_fault(
    lines: Lines, folder: str, environ: Mapping[str, str], *, is_later: bool
) -> tuple[int, str] | None:
    for number, line in lines:
        if cause := _fault_of(line, environ):
            return number, cause
    return _syntax_fault(lines, environ) or _missing_program(lines, folder, environ, is_later)


def _warn_of_setup(lines: Lines, source: str) -> None:
    """As a script has. It succeeds as a job, and the later lines run without it."""
    for number, line in lines[:-1]:
        if "$(" not in line and _SETUP.fullmatch(_bare(line)):
            cure = "Do that before you submit, or join it to each command with &&"
            warn([f"line {number} of {source} has no effect on the others: each is a job. {cure}"])
            break


def _bare(line: str) -> str:
    """Without its comment, and with _ for what is quoted."""
    return _QUOTED.sub(lambda match: "" if match[0][0] == "#" else "_", line).rstrip()


def _decode(data: bytes, source: str) -> str:
    if data.startswith((b"{\\rtf", b"PK\x03\x04", b"%PDF")):
        raise InvalidValue(f"{source} is a document, not plain text. Save it as plain text")
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            try:
                return data.decode(encoding)
            except UnicodeDecodeError as error:
                raise InvalidValue(f"{source} is damaged {encoding.upper()}: {error.reason}") from None
    return data.decode("utf-8", "surrogateescape")  # in another encoding, its bytes reach the shell unchanged


def _fault_of(line: str, environ: Mapping[str, str]) -> str | None:
    if "\0" in line:
        return "has a NUL byte (if the file is UTF-16, save it as UTF-8)"
    if len(line) > MAX_LINE_BYTES // 4 and len(_bytes(line)) > MAX_LINE_BYTES:
        return f"is longer than the {MAX_LINE_BYTES} bytes that a command may have"
    bare = _bare(line)
    if found := _TYPOGRAPHY.search(bare):
        import unicodedata

        return f"has a word processor's {unicodedata.name(found[0]).lower()}. Type it plainly, or quote it"
    if _CONTINUED.search(bare):
        return "goes on in the next line, but each command must be on one"
    if bare.endswith("&"):
        return "ends with &, which would end the job before its work"
    if any(mark in bare for mark in ("'", '"', "`", "<<")) or bare.count("(") != bare.count(")"):
        return _shell_says(line, environ)  # alone, since a later line could close what this one opens
    return None


def _syntax_fault(lines: Lines, environ: Mapping[str, str]) -> tuple[int, str] | None:
    """One shell reads as many lines as an argument holds, and a fault among them is found by halving."""
    if len(lines) == 1:
        return (lines[0][0], cause) if (cause := _shell_says(lines[0][1], environ)) else None
    script = "".join(f"if {line}\nthen :; fi\n" for _, line in lines)
    if len(_bytes(script)) <= MAX_LINE_BYTES and not _shell_says(script, environ):
        return None
    half = len(lines) // 2
    return _syntax_fault(lines[:half], environ) or _syntax_fault(lines[half:], environ)


def _shell_says(script: str, environ: Mapping[str, str]) -> str | None:
    command: list[str | bytes] = [shell(environ), "-n", "-c", "--", _bytes(script)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, env={}, capture_output=True)
    if not done.returncode:
        return None
    cause = re.sub(r"^.*?\d+: ", "", done.stderr.decode(errors="replace").partition("\n")[0])
    return f"is not a whole shell command ({printable(cause, 200)})"


def _missing_program(
    lines: Lines, folder: str, environ: Mapping[str, str], is_later: bool
) -> tuple[int, str] | None:
    """Of those that begin with a plain word. The shell is asked, since that may be one of its own."""
    firsts: dict[str, int] = {}
    for number, line in lines:
        if (match := _PROGRAM.match(line)) and not (is_later and "/" in match[1]):
            firsts.setdefault(match[1], number)
    script = 'while read -r word; do command -v -- "$word" >/dev/null || { echo "$word"; exit; }; done'
    words = _bytes("".join(f"{word}\n" for word in firsts))
    asked = {
        name: value for name, value in environ.items() if name == "PATH" or name.startswith("BASH_FUNC_")
    }
    done = subprocess.run(
        [shell(environ), "-c", script], input=words, env=asked, cwd=folder, capture_output=True
    )
    if (word := done.stdout.decode(errors="replace").strip()) in firsts:
        return firsts[word], f"runs {quoted(word)}, which was not found or cannot be executed"
    return None


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")

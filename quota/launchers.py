"""Finds the program behind launchers: `train` in `uv run torchrun --nproc-per-node 2 train.py --key SECRET`.

A wrong guess at whether an option takes a value could land on one of the program's arguments, which other
users must not see. So the search stops at the launcher wherever the next word could be either.

The start-up hook imports this, so it imports next to nothing.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_MAX_DEPTH = 8


class _Launcher:
    """An option whose value is a number needs no listing. `--fsdp_` stands for all that begin so."""

    def __init__(
        self, verb: str = "", *, switches: str = "", valued: str = "", paired: str = "", operands: int = 0
    ) -> None:
        self.verb, self.operands = verb, operands  # the words before the program that are no options
        self._options = (switches, valued, paired)

    def value_count(self, option: str) -> int | None:
        family = option.partition("_")[0] + "_"
        for count, options in enumerate(self._options):
            if {option, family}.intersection(options.split()):
                return count
        return None


_CONDA = _Launcher(
    "run",
    switches="-s -v --no-capture-output --live-stream --clean-env",
    valued="-n --name -p --prefix -r --root-prefix --cwd -e --env -a --attach",
)
_TORCHRUN = _Launcher(
    switches="--standalone -m --module --no-python --no_python --run-path --run_path --use-env --use_env",
    valued="--nnodes --nproc-per-node --nproc_per_node --rdzv-backend --rdzv-endpoint --rdzv-id --rdzv-conf "
    "--rdzv_ --master-addr --master_addr --local-addr --local_addr --log-dir --log_dir --role -r --redirects "
    "-t --tee --start-method --start_method --numa-binding --numa_binding",
)
_ACCELERATE = {
    "switches": "-m --module --no_python -q --quiet --cpu --multi_gpu --use_deepspeed --use_fsdp --debug",
    "valued": "--config_file --mixed_precision --gpu_ids --dynamo_backend --dynamo_mode --main_process_ip "
    "--rdzv_ --log_dir --deepspeed_ --offload_ --zero3_ --fsdp_ --megatron_ --parallelism_ --fp8_backend",
}
_MPIRUN = _Launcher(
    switches="--allow-run-as-root --oversubscribe -oversubscribe --tag-output --report-bindings -q -v",
    valued="-H -host --host -hostfile --hostfile -machinefile --machinefile -x -wdir --prefix "
    "--bind-to -bind-to --map-by -map-by --rank-by",
    paired="-mca --mca -gmca --gmca",
)
_LAUNCHERS = {
    "accelerate": _Launcher("launch", switches=_ACCELERATE["switches"], valued=_ACCELERATE["valued"]),
    "accelerate.commands.launch": _Launcher(switches=_ACCELERATE["switches"], valued=_ACCELERATE["valued"]),
    "conda": _CONDA,
    "deepspeed": _Launcher(
        switches="--module --no_python --no_local_rank --bind_cores_to_rank",
        valued="-H --hostfile -i --include -e --exclude --master_addr --launcher --launcher_args",
    ),
    "env": _Launcher(),
    "exec": _Launcher(),
    "mamba": _CONDA,
    "micromamba": _CONDA,
    "mpiexec": _MPIRUN,
    "mpirun": _MPIRUN,
    "nice": _Launcher(),
    "nohup": _Launcher(),
    "pdm": _Launcher("run"),
    "pipenv": _Launcher("run"),
    "pixi": _Launcher(
        "run",
        switches="-x --executable --clean-env --skip-deps --frozen --locked --no-install --as-is",
        valued="-e --environment -m --manifest-path",
    ),
    "poetry": _Launcher("run", switches="--no-plugins --no-cache", valued="-C --directory -P --project"),
    "srun": _Launcher(
        switches="--pty -u --unbuffered -l --label --exclusive --exact --overlap -K -v",
        valued="-A --account -C --constraint -D --chdir -e --error -G --gpus --gres -J --job-name --mem "
        "--mpi -o --output -p --partition -q --qos -t --time -w --nodelist -x --exclude --export --cpu-bind",
    ),
    "stdbuf": _Launcher(switches="-oL -eL", valued="-i -o -e"),
    "time": _Launcher(switches="-p -v"),
    "timeout": _Launcher(switches="--foreground", valued="-k --kill-after -s --signal", operands=1),
    "torch.distributed.launch": _TORCHRUN,
    "torch.distributed.run": _TORCHRUN,
    "torchrun": _TORCHRUN,
    "uv": _Launcher(
        "run",
        switches="-m --module -s --script -q --quiet -v --verbose -n --no-cache -U --upgrade --all-extras "
        "--all-groups --no-dev --isolated --active --no-sync --locked --frozen --no-project --offline",
        valued="-p --python -w --with --with-editable --with-requirements --extra --group --package "
        "--env-file --directory --project --index -i --index-url --extra-index-url --cache-dir --config-file",
    ),
}
_SHELLS = ("sh", "bash", "dash", "zsh")
_SET_UP = (
    "cd",
    "export",
    "source",
    ".",
    "set",
    "unset",
    "ulimit",
    "umask",
    "module",
    "mkdir",
    "echo",
    "sleep",
)
_COMPOUND = ("if", "for", "while", "until", "case", "function", "eval", "trap", "{", "[", "[[", "!")
# A word with plain quotes and variables, or what ends a command. The search stops at anything else.
_TOKEN = r"""[ \t]*+(?:(&&|;|\n)|((?:[^\s'"\\;&|<>()`$#]|'[^']*+'|"[^"\\`(]*+"|\$\w|\$\{\w++\})++))"""


def program_of(command: "Sequence[str]") -> str:
    """The name of the script, module or program that does the work, or else of the last launcher."""
    name = ""
    for _ in range(_MAX_DEPTH):
        if not command:
            break
        name = command[0].partition("?")[0].rstrip("/").rpartition("/")[2] or name  # uv takes a URL too
        if _is_python(name):
            _, target, arguments = split_python(command)
            command = [target, *arguments] if target else []
        elif name in _SHELLS:
            command = _behind_shell(command[1:])
        elif name in _LAUNCHERS:
            command = _behind(_LAUNCHERS[name], command[1:])
            if command and (" " if name == "pixi" else " -") in command[0]:  # a whole line in one word
                command = _first_command(command[0])
        else:
            break
    return name.removesuffix(".py").removesuffix(".sh")


def split_python(command: "Sequence[str]") -> tuple[str, str, list[str]]:
    """What a Python command line runs, as "script", "module" or "", then its path or name and arguments."""
    arguments = iter(command[1:])
    for argument in arguments:
        if argument == "-":
            break
        if argument == "--" or not argument.startswith("-"):
            return "script", next(arguments, "") if argument == "--" else argument, list(arguments)
        if argument == "--check-hash-based-pycs":
            next(arguments, "")
        elif not argument.startswith("--"):
            # Short options can be run together, up to the first that takes a value.
            at = next((at for at, letter in enumerate(argument) if letter in "cmWX"), 0)
            value = (argument[at + 1 :] or next(arguments, "")) if at else ""
            if argument[at] in "cm":
                return ("module", value, list(arguments)) if argument[at] == "m" else ("", "", [])
    return "", "", []


def _is_python(name: str) -> bool:
    return name.removesuffix("-dbg").rstrip("dmt").rstrip("0123456789.") in ("python", "pypy")


def _is_assignment(word: str) -> bool:
    return "=" in word and word.partition("=")[0].isidentifier()


def _behind(launcher: _Launcher, words: "Sequence[str]") -> "Sequence[str]":
    at, verb, operands = 0, launcher.verb, launcher.operands
    while at < len(words) and (word := words[at]) != "-":
        at += 1
        if word.startswith("-"):
            count = launcher.value_count(word) if "=" not in word and word != "--" else 0
            if count is None and (count := _likely_value_count(word, "".join(words[at : at + 1]))) is None:
                break
            at += count
        elif verb:
            if word != verb:
                break
            verb = ""
        elif operands:
            operands -= 1
        elif not _is_assignment(word):
            return words[at - 1 :]
    return []


def _likely_value_count(option: str, following: str) -> int | None:
    """For an option that is not listed. None: the following word could be its value, or the program."""
    if following.isdigit():
        return 1
    is_program = following.endswith((".py", ".sh")) or _is_python(following.rpartition("/")[2])
    has_value = option[2:].isdigit() or option[1:].isdigit()  # as -n4
    return 0 if has_value or following.startswith("-") or (is_program and " " not in following) else None


def _behind_shell(words: "Sequence[str]") -> "Sequence[str]":
    at, letters = 0, ""
    while at < len(words) and words[at].startswith(("-", "+")):
        option = words[at]
        letters += "" if option.startswith("--") else option
        at += 2 if option.endswith(("o", "O")) or option in ("--rcfile", "--init-file") else 1
    if "s" in letters or at >= len(words):  # the script is on stdin, and the rest are its arguments
        return []
    if "c" not in letters:
        return words[at:]
    return [] if words[at].isalnum() else _first_command(words[at])  # a lone word may not be a command


def _first_command(script: str) -> "Sequence[str]":
    """The first that is more than a preparation, as far as its words are plain."""
    import re

    token, at = re.compile(_TOKEN), 0
    words: list[str] = []
    while True:
        match = token.match(script, at)
        if match and match[2]:
            if words or not _is_assignment(match[2]):
                words.append(re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda m: m[1] or m[2] or "", match[2]))
        elif words and words[0] not in _SET_UP and words[1:2] != ["activate"]:
            return [] if words[0] in _COMPOUND or "$" in words[0].rpartition("/")[2] else words
        else:
            words = []
        if not match:
            return []
        at = match.end()

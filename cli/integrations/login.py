"""A limit for every program that is started from a shell."""

import os
import shlex

from gpuquota.cli.integrations.guide import Choices, Guide, audit_module, one_line, python, starter_config
from gpuquota.quota.folder import SYSTEM_CONFIG, choose_folder, config_path

_PROFILE = """\
# Every program that is started from this shell, and uses a GPU, is capped by gpuquota.
if [ -r {module} ]; then
    case ":${{LD_AUDIT-}}:" in
        *:{module}:*) ;;
        *) LD_AUDIT="${{LD_AUDIT:+$LD_AUDIT:}}"{module} ;;
    esac
    export LD_AUDIT GPUQUOTA_PYTHON={python}
    export GPUQUOTA_LOGIN_LIMIT="${{GPUQUOTA_LOGIN_LIMIT-}}"
{limit}else
    printf 'gpuquota: programs started here are NOT capped: cannot read %s\\n' {module} >&2
fi
"""

# `clients/login.py` and the NVML shim tell this default from a limit that the user has chosen.
_LIMIT = """\
    [ -n "${{GPUQUOTA_LIMIT-}}" ] || GPUQUOTA_LOGIN_LIMIT={size}
    export GPUQUOTA_LIMIT="${{GPUQUOTA_LIMIT:-{size}}}"
"""

# At the top, since these files often return early in a shell that ssh runs for one command.
_PREPEND = """\
for file in {files}; do
    [ ! -s "$file" ] || grep -qF {mark} "$file" || sed -i --follow-symlinks {edit} "$file"
done"""


def guide(choices: Choices) -> Guide:
    steps = Guide()
    limit = _LIMIT.format(size=choices.limit) if choices.limit else ""
    profile = _PROFILE.format(module=shlex.quote(audit_module()), python=shlex.quote(python()), limit=limit)
    if choices.for_user:
        home = os.path.expanduser("~")
        config = one_line(
            config_path(os.environ, choose_folder(os.environ, os.getuid(), os.path.exists), home)
        )
        script = "~/.config/gpuquota/gpuquota.sh"
        steps.say("Caps every program that you start from a shell, in any language. It needs no root.")
        steps.write(one_line(f"{home}/.config/gpuquota/gpuquota.sh"), profile)
        steps.run(
            "for file in ~/.profile ~/.bashrc ~/.zshenv; do", '    [ -s "$file" ] || echo >>"$file"', "done"
        )
        files = "~/.profile ~/.bash_profile ~/.bashrc ~/.zshenv"
    else:
        config, script = SYSTEM_CONFIG, "/etc/profile.d/gpuquota.sh"
        steps.needs_everyone_to_read_the_install()
        steps.say(
            """Caps every program that any user starts from a shell, in any language. Do these steps as root,
            after those of `gpuquota integrate systemd`. For yourself alone, with no root, add --user."""
        )
        steps.write("/etc/profile.d/gpuquota.sh", profile)
        files = "/etc/bash.bashrc /etc/bashrc /etc/zsh/zshenv /etc/zshenv"
    steps.say("Have each kind of shell read it, also the one that ssh starts for a single command.")
    line = f"[ ! -e {script} ] || . {script}"  # sh gives up the whole profile over a missing file
    steps.run(_PREPEND.format(files=files, mark=shlex.quote(line), edit=shlex.quote(f"1i {line}")))
    if not choices.limit:
        steps.say("A program that names no limit gets `limit` under [defaults] in the broker's config.")
        if not (choices.for_user and config == SYSTEM_CONFIG):
            steps.write(config, starter_config(None), keep=True)
    steps.say("It holds from the next login. For another limit:", "GPUQUOTA_LIMIT=20GiB ./program")
    return steps

"""A shell that has read the login script, and puppets that ask NVML."""

import json
import re
import sys
from pathlib import Path

from support.loading import AUDIT

# As the first release printed it with --limit 8GiB. With no --limit it had no line for the limit.
FIRST_SCRIPT = f"""\
if [ -r {AUDIT} ]; then
    case ":${{LD_AUDIT-}}:" in
        *:{AUDIT}:*) ;;
        *) LD_AUDIT="${{LD_AUDIT:+$LD_AUDIT:}}"{AUDIT} ;;
    esac
    export LD_AUDIT GPUQUOTA_PYTHON={sys.executable}
    export GPUQUOTA_LIMIT="${{GPUQUOTA_LIMIT:-8GiB}}"
fi
"""
SCRIPTS = ("config", "flag", "first release's config", "first release's flag")


def log_in(box, script="config"):
    """Installs a user's script for a default of 8 GiB, and returns the variables that a login then has."""
    home = box.folder / "home"
    home.mkdir(exist_ok=True)
    flags = ["--limit", "8GiB"] * script.endswith("flag")
    box.configure('[defaults]\nlimit = "8GiB"' * (not flags))
    box.run("sh", "-ec", box.gpuquota("integrate", "login", "--user", *flags, HOME=home).stdout, HOME=home)
    if script.startswith("first"):
        text = FIRST_SCRIPT if flags else re.sub(r".*GPUQUOTA_LIMIT.*\n", "", FIRST_SCRIPT)
        (home / ".config/gpuquota/gpuquota.sh").write_text(text)
    return variables_after(box, ". ~/.profile", HOME=home)


def variables_after(box, commands, **variables):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    shell = box.run("sh", "-c", f'{commands}; exec "$@"', "sh", sys.executable, "-Sc", show, **variables)
    kept = ("GPUQUOTA_", "LD_AUDIT", "HOME")
    return {name: value for name, value in json.loads(shell.stdout).items() if name.startswith(kept)}


def watching(puppet):
    """Gives a puppet the functions of nvml_view.py."""
    puppet.execute("sys.path.insert(0, folder); from nvml_view import *", folder=str(Path(__file__).parent))
    return puppet

"""Completion in a real bash, and hints for packages that are missing."""

import pytest

pytestmark = pytest.mark.simulated


def test_bash_completes_commands_options_and_choices(box):
    (box.folder / "script").write_text(box.gpuquota("completion", "bash").stdout)

    def completed(line):
        words = f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}"
        call = "$(complete -p gpuquota | grep -o '_shtab\\w*')"
        return box.run("bash", "-c", f'. ./script; {words}; {call}; echo "${{COMPREPLY[@]}}"').stdout.split()

    assert sorted(completed("gpuquota re")) == ["reclaim", "remove", "resize"]
    assert completed("gpuquota pa") == ["park"] and completed("gpuquota submit --pa") == ["--park-after"]
    assert completed("gpuquota run --li") == ["--limit"]
    assert completed("gpuquota integrate sl") == ["slurm"]


@pytest.mark.parametrize(
    ("module", "command"),
    [("textual", ["top"]), ("prometheus_client", ["serve", "--metrics=1"]), ("shtab", ["completion", "zsh"])],
)
def test_missing_package_gives_an_install_hint(box, module, command):
    code = f"import sys; sys.modules[{module!r}] = None; from gpuquota.cli.main import main; main({command})"
    done = box.python(code, check=False)
    assert done.returncode == 1 and done.stderr.endswith(f"pip install {module.replace('_', '-')}\n")

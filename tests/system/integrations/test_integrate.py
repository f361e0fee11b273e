"""What all the guides have in common."""

import pytest

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("program", ["systemd", "login", "docker", "jupyter", "slurm", "ray"])
def test_guide_is_a_valid_script_and_printing_it_changes_nothing(box, program):
    home = box.folder / "home"
    home.mkdir()
    script = box.gpuquota("integrate", program, HOME=home).stdout
    box.run("sh", "-nc", script)
    assert "gpuquota" in script
    assert not any(home.iterdir()) and not any((box.machine.folder / "run").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["login", "--limit", "8"], "unit"),
        (["slurm", "--limit", "8GiB"], "--limit means nothing for slurm"),
        (["systemd", "--file", "x"], "gpuquota.service"),
        (["docker", "--name", "a\nEND_OF_FILE"], "control character"),
        (["nomad"], "docker"),
    ],
)
def test_bad_choice_is_named(box, arguments, cause):
    done = box.gpuquota("integrate", *arguments, check=False)
    assert done.returncode and not done.stdout
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_missing_ray_gives_an_install_hint(box):
    code = (
        "import sys; sys.modules['ray'] = None; from gpuquota.cli.main import main; main(['status', '--ray'])"
    )
    done = box.python(code, check=False)
    assert (done.returncode, done.stderr) == (
        1,
        "gpuquota: this needs Ray. Install it with: pip install ray\n",
    )

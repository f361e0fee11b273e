"""A job is named after its script, past launchers, and never after one of the script's arguments."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuquota.quota import tree
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import advised_limit_bytes, parse_size
from support import GiB, MiB

LAUNCHERS = [
    "uv run",
    "uv -q --directory work run --with torch --python 3.12 --frozen --",
    "uv run --an-option-of-next-year=1 python -u",
    "torchrun --standalone --nproc-per-node gpu --nnodes=1",
    "torchrun --rdzv_endpoint host:29400 --max-restarts 3",
    "/venv/bin/python3.12 /venv/bin/torchrun --nproc_per_node 2",
    "python -m torch.distributed.run --standalone",
    "python -m torch.distributed.launch --use-env",
    "accelerate launch --multi_gpu --mixed_precision bf16 --fsdp_sharding_strategy FULL_SHARD",
    "python -m accelerate.commands.launch --num_processes 2",
    "deepspeed --include localhost:0,1 --no_local_rank",
    "poetry -C work run python",
    "pdm run",
    "pixi run -e cuda python",
    "conda run -n ml --no-capture-output python",
    "micromamba run -p /envs/ml accelerate launch",
    "srun -N1 -p gpu --gres gpu:1 --pty",
    "mpirun -np 4 --mca btl self,tcp -x TOKEN --bind-to none",
    "nice -n 10 nohup timeout -s INT 2h env A=b",
    "nice -10 stdbuf -oL",
    "bash -eu -o pipefail",
]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("program", ["jobs/train.py", "./train"])
def test_job_is_named_after_the_script_behind_its_launcher(launcher, program):
    assert tree.default_name([*launcher.split(), program, "secret", "--key", "secret.py"]) == "train"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("torchrun -m pkg.train secret", "pkg.train"),
        ("uv run --new-switch train.py secret", "train"),
        ("uv run --new-switch --other python3 train.py secret", "train"),
        ("uv run https://example.org/train.py?key=a/secret", "train"),
        ("pixi run 'python train.py secret'", "train"),
        ("conda run 'python train.py --key secret'", "train"),
        ("./python_tool secret", "python_tool"),
        ("python accelerate.py launch secret", "accelerate"),
        ("uv run --new-switch train secret", "uv"),
        ("uv run - secret.py", "uv"),
        ("uv publish --token secret.py", "uv"),
        ("uv run python -c secret", "python"),
        ("env -S 'prog --key secret.py'", "env"),
        ("torchrun --nnodes", "torchrun"),
        ("bash -s secret", "bash"),
        ("bash --rcfile secret -i", "bash"),
        ("env " * 20 + "train", "env"),
    ],
)
def test_search_stops_where_the_next_word_could_be_an_argument(command, name):
    assert tree.default_name(shlex.split(command)) == name


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python train.py --key secret > log 2>&1", "train"),
        ("cd 'my work' && KEY='a secret' exec uv run \"$HOME/my train.py\" secret", "my train"),
        ("source venv/bin/activate; conda activate ml\n\n./render.sh secret", "render"),
        ("echo ';' secret && vllm serve secret", "vllm"),
        ("echo a \\; secret", "sh"),
        ("echo a # ; secret", "sh"),
        ("KEY=$(cat secret) prog", "sh"),
        ("KEY=a\\ secret prog", "sh"),
        ("$PROGRAM secret", "sh"),
        ("for key in secret; do prog; done", "sh"),
        ("echo 'open ; secret", "sh"),
    ],
)
def test_shell_line_is_named_after_its_first_real_command(line, name):
    assert tree.default_name(["/bin/sh", "-c", line]) == name


@settings(max_examples=50, deadline=None)
@given(st.sampled_from(LAUNCHERS), st.lists(st.text(), max_size=4))
def test_no_argument_changes_the_name(launcher, arguments):
    command = [*launcher.split(), "train.py", *arguments]
    assert tree.default_name(command) == tree.default_name(["sh", "-c", shlex.join(command)]) == "train"


def test_start_up_hook_sees_what_python_itself_runs_and_not_past_it():
    assert tree.python_target(["python", "-u", "/bin/torchrun", "train.py"]) == ("script", "/bin/torchrun")


def test_advice_is_a_tenth_more_and_two_gib_at_least_unless_the_card_is_smaller():
    assert advised_limit_bytes(900 * MiB) == 2 * GiB
    assert advised_limit_bytes(10 * GiB) == 11 * GiB
    assert advised_limit_bytes(900 * MiB, 1500 * MiB + 7) == 1500 * MiB
    assert advised_limit_bytes(1500 * MiB + 1, 1500 * MiB + 7) == 1500 * MiB + 7


def test_auto_is_one_limit_however_it_is_spelled_and_no_other_size():
    inherited = {"GPUQUOTA_JOB": "token", "GPUQUOTA_JOB_LIMIT": "auto"}
    assert tree.place_of(inherited | {"GPUQUOTA_LIMIT": " Auto"}) == tree.SHARED
    assert tree.place_of(inherited | {"GPUQUOTA_LIMIT": "max"}) == tree.OWN
    with pytest.raises(InvalidValue, match="yet to begin"):
        parse_size("auto")


def test_reservation_that_only_chose_the_cards_leaves_no_history(world):
    world.run("6GiB", scope="process").release(None)
    assert world.history == []
    world.run("6GiB").release()
    assert len(world.history) == 1


@pytest.mark.parametrize(
    ("script", "seconds", "count"),
    [("/cli/checks/probe.py", 5, 0), ("/cli/checks/probe.py", 300, 1), ("doctor.py", 5, 1)],
)
def test_likeness_to_a_probe_hides_no_real_use(world, script, seconds, count):
    job = world.run("1GiB", name="doctor", command=f"python {script} allocate")
    world.advance(seconds)
    job.release()
    assert len(world.history) == count

"""The start-up hook and gpuquota.limit(): who is one job, and what happens when no cap can hold."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import gpuquota
from gpuquota.clients import environment
from gpuquota.quota.tree import default_name
from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_until
from support.box import GPUQUOTA
from support.loading import AUDIT, LIB, build, real_path

pytestmark = pytest.mark.simulated

NO_DEVICE = 100
INIT = "import ctypes; print(*(ctypes.CDLL('libcuda.so.1').cuInit(0) for _ in range(2)))"
MODULES = "import sys; print(*sys.modules)"


def assert_refused(done, *words):
    assert done.stdout == f"{NO_DEVICE} {NO_DEVICE}\n"
    assert done.stderr.count("gpuquota:") == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def copy_of_package(box):
    """Returns its lib folder, and a function that runs Python source with its hook."""
    site = box.folder / "site"
    shutil.copytree(Path(gpuquota.__file__).parent, site / "gpuquota", ignore=shutil.ignore_patterns("lib"))
    shutil.copy(site / "gpuquota/clients/gpuquota.pth", site)

    def run(source, before="", **variables):
        source = f"import site\n{before}\nsite.addsitedir({str(site)!r})\n{source}"
        return box.run(sys.executable, "-S", "-c", source, check=False, limit="1GiB", **variables)

    return shutil.copytree(LIB, site / "gpuquota/lib"), run


def test_hook_imports_nothing_unless_asked_and_little_then(box):
    # The hook cannot do without ctypes, which from Python 3.13 on may import threading.
    plain = set(box.python(f"import ctypes\n{MODULES}").stdout.split())
    assert "gpuquota" not in plain
    added = {name.partition(".")[0] for name in set(box.python(MODULES, limit="1GiB").stdout.split()) - plain}
    assert "gpuquota" in added
    assert not added & {"re", "enum", "typing", "pathlib", "socket", "threading", "msgspec", "zmq", "cuda"}


@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_children_share_the_limit_however_it_is_spelled(box, how):
    parent = box.puppet(limit="4GiB", context=False)
    first, second = parent.child(how), parent.child(how, limit="4096m")
    first.alloc(3 * GiB)
    assert second.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert box.job()["name"] == "puppet_main"


def test_child_with_another_limit_is_a_job_of_its_own_with_its_children(box):
    parent = box.puppet(limit="4GiB", context=False)
    sibling, child = parent.child(), parent.child(limit="2GiB", context=False)
    first, second = child.child(), child.child()
    assert first.mem_info() == second.mem_info() == (2 * GiB - 512 * MiB, 2 * GiB)
    assert parent.child("fork", limit="2GiB").mem_info() == (2 * GiB - 256 * MiB, 2 * GiB)
    assert sibling.mem_info() == (4 * GiB - 256 * MiB, 4 * GiB)


def test_allocator_alone_turns_the_shim_on(box, allocator):
    box.configure('[defaults]\nlimit = "3GiB"')
    assert box.puppet(allocator=allocator).mem_info()[1] == 3 * GiB


def test_empty_limit_is_not_taken_for_no_limit(box):
    job = box.puppet(limit="", context=False)
    assert job.try_open() != SUCCESS
    assert "empty" in job.stderr


def test_no_driver_is_explained_to_whoever_wants_one(box):
    box.machine.set("driver", "none")
    assert_refused(box.python(INIT, limit="1GiB"), "no NVIDIA driver")
    assert_refused(box.python(INIT, limit="1GiB", LD_AUDIT=AUDIT), "no NVIDIA driver")


def test_driver_that_was_loaded_first_gives_no_gpu(box):
    early = {"limit": "1GiB", "LD_PRELOAD": real_path(box)}
    assert_refused(box.python(INIT, **early), "CUDA was loaded before", "gpuquota run")
    assert box.python("print(1)", **early).stderr == ""
    # The cure that the message names.
    source = f"""{INIT}
total = ctypes.c_size_t()
ctypes.CDLL(None).cuDeviceTotalMem_v2(ctypes.byref(total), 0)
print(total.value)"""
    assert box.python(source, LD_AUDIT=AUDIT, **early).stdout == f"0 0\n{GiB}\n"


def test_function_that_was_fetched_before_the_hook_gives_no_gpu(box):
    _, run = copy_of_package(box)
    assert run("print(init(0))", "import ctypes; init = ctypes.CDLL('libcuda.so.1').cuInit").stdout == "100\n"


def test_program_that_already_uses_the_gpu_does_not_run_on(box):
    _, run = copy_of_package(box)
    done = run("print('uncapped')", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    assert (done.returncode, done.stdout, done.stderr.count("gpuquota:")) == (1, "", 1)


def test_damaged_install_never_runs_uncapped(box):
    lib, run = copy_of_package(box)
    audit = lib / environment.AUDIT_MODULE
    (lib / "libgpuquota-cuda.so").write_text("damaged")
    assert run("print(1)").stderr == ""
    assert_refused(run(INIT), "cannot be loaded", "libgpuquota-cuda.so")
    assert_refused(run(INIT, LD_AUDIT=audit), "cannot be loaded")
    bare = box.run(sys.executable, "-S", "-c", INIT, check=False, LD_AUDIT=audit)
    assert (bare.stdout, bare.stderr.count("gpuquota:")) == ("", 1)

    shutil.rmtree(lib)
    assert_refused(run(INIT), "missing")


def test_policy_that_forbids_changing_the_symbol_table_never_runs_uncapped(box):
    source = "#include <errno.h>\nint mprotect(void) { errno = EACCES; return -1; }"
    policy = {"limit": "1GiB", "LD_PRELOAD": build(box.folder / "policy.so", source, "-shared", "-fPIC")}
    assert_refused(box.python(INIT, **policy), "Permission denied", "gpuquota run")
    assert box.puppet(LD_AUDIT=AUDIT, **policy).try_alloc(GiB)[0] == OUT_OF_MEMORY


def test_python_without_ctypes_never_runs_uncapped(box):
    _, run = copy_of_package(box)
    done = run(f"del sys.modules['_ctypes']; {INIT}", "import sys; sys.modules['_ctypes'] = None")
    assert_refused(done, "_ctypes")


@pytest.mark.parametrize(
    "command", [[GPUQUOTA], [sys.executable, "-m", "gpuquota"]], ids=["script", "module"]
)
def test_command_never_caps_itself(box, command):
    variables = {"limit": "1GiB", "LD_AUDIT": AUDIT}
    broker = box.start(*command, "serve", **variables)
    wait_until(Path(box.env()["GPUQUOTA_DIR"], "shim.sock").exists)
    job = box.puppet(limit="8GiB", allocator="pool")
    job.alloc(2 * GiB)
    status = json.loads(box.run(*command, "status", "--json", **variables).stdout)
    assert [gpu["total_bytes"] for gpu in status["gpus"]] == [16 * GiB]
    assert [job["gpus"][0]["pooled_bytes"] for job in status["jobs"]] == [2 * GiB]
    assert "libgpuquota-nvml" not in Path(f"/proc/{broker.pid}/maps").read_text()


def test_users_script_that_has_the_commands_name_is_capped(box):
    (box.folder / "gpuquota").write_text("import os; print('LD_AUDIT' in os.environ)")
    assert box.run(sys.executable, "gpuquota", limit="1GiB").stdout == "True\n"


@pytest.mark.parametrize(
    "outer", [{}, {"limit": "8GiB"}, {"LD_AUDIT": AUDIT}], ids=["none", "variable", "audit"]
)
def test_limit_call_caps_the_process_and_its_children(box, outer):
    job = box.puppet(context=False, **outer)
    job.execute("import gpuquota; gpuquota.limit('1GiB'); gpuquota.limit(2 << 30, name='eval')")
    job.open_context()
    assert box.job()["name"] == "eval"
    assert job.child().mem_info() == (2 * GiB - 512 * MiB, 2 * GiB)
    assert job.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("variables", "before", "size", "words"),
    [
        ({}, "driver()", "1GiB", "CUDA was loaded before"),
        ({"limit": "4GiB"}, "open_context()", "1GiB", "CUDA was loaded before"),
        ({}, "", "12", "no unit"),
    ],
)
def test_limit_call_that_raises_changes_nothing(box, variables, before, size, words):
    job = box.puppet(context=False, **variables)
    job.execute(f"""
        import gpuquota
        {before}
        environ = dict(os.environ)
        try:
            gpuquota.limit({size!r})
        except gpuquota.Error as error:
            message = str(error)
    """)
    assert words in job.evaluate("message")
    assert job.evaluate("environ == dict(os.environ)")
    job.open_context()
    assert job.mem_info()[1] == (4 if variables else 16) * GiB


def test_another_audit_module_keeps_working(box):
    source = '#include <unistd.h>\nunsigned la_version(unsigned v) { return write(1, "other ", 6) ? v : 0; }'
    other = build(box.folder / "other.so", source, "-shared", "-fPIC")
    launch = "import os; os.execvp('printenv', ['printenv', 'LD_AUDIT'])"
    done = box.python(launch, limit="1GiB", LD_AUDIT=f"{AUDIT}:{other}")
    assert done.stdout == f"other other {other}:{AUDIT}\n"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -u jobs/train.py --token=secret", "train"),
        ("python3.12 -X dev -W ignore -m pkg.serve secret", "pkg.serve"),
        ("python -Bmpytest", "pytest"),
        ("python -c secret", "python"),
        ("python - secret", "python"),
        ("/opt/render.sh secret", "render"),
        ("./a\x1b[2Jb", "a_[2Jb"),
        ("", "job"),
    ],
)
def test_default_name_never_shows_arguments(command, name):
    assert default_name(command.split()) == name

"""Programs that do not use CUDA behave as they do without gpuquota, even with no driver and no broker."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.loading import AUDIT, LIB, build

pytestmark = pytest.mark.simulated

LAUNCH = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"

STORAGE = (
    '__thread char kept[%d] __attribute__((tls_model("initial-exec"))); char *f%d(void) { return kept; }'
)

INTROSPECT = """
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
static void *nothing(void *argument) { return argument; }
int main(int count, char **arguments) {
    char name[16];
    pthread_t thread;
    pthread_attr_t smallest;
    pthread_attr_init(&smallest);
    pthread_attr_setstacksize(&smallest, 16384);
    prctl(PR_GET_NAME, name);
    printf("%s %d", name, pthread_create(&thread, &smallest, nothing, NULL));
    for (int i = 0; i < count; i++)
        printf(" [%s]", arguments[i]);
    return 7;
}"""


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("driver", ["current", "none"])
def test_ordinary_programs_notice_nothing(box, driver):
    box.machine.set("driver", driver)
    commands = [
        ["true"],
        ["bash", "-c", "ls /proc/self/fd; grep -E 'Threads|Sig(Blk|Cgt)' /proc/self/status; exit 3"],
        ["git", "hash-object", __file__],
        ["ssh", "-V"],
        [build(box.folder / "static", INTROSPECT, "-static", "-pthread"), "a b"],
        [build(box.folder / "dynamic", INTROSPECT, "-pthread"), ""],
        [sys.executable, "-m", "pip", "--version"],
        [
            sys.executable,
            "-c",
            "import os; print(os.listdir('/proc/self/fd'), len(os.listdir('/proc/self/task')))",
        ],
    ]
    for command in (command for command in commands if shutil.which(command[0])):
        plain = box.python(LAUNCH, *command, check=False)
        capped = box.python(LAUNCH, *command, check=False, limit="not even a size")
        assert outcome(capped) == outcome(plain)
    assert os.listdir(box.env()["GPUQUOTA_DIR"]) == []


def test_program_finds_no_driver_where_there_is_none(box):
    box.machine.set("driver", "none")
    command = [sys.executable, "-S", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    plain = box.run(*command, check=False)
    assert outcome(box.run(*command, check=False, LD_AUDIT=AUDIT)) == outcome(plain)


needs_the_tunable = pytest.mark.skipif(
    tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split("."))) < (2, 32),
    reason="glibc has had the tunable since 2.32",
)


@needs_the_tunable
@pytest.mark.parametrize("sizes", [[3000], [700, 700, 700], [4000, 900_000]], ids=str)
def test_program_whose_libraries_need_much_thread_storage_starts(box, sizes):
    """jemalloc needs about 3 KiB, and ThreadSanitizer most of a MiB."""
    libraries = [
        str(
            build(
                box.folder / f"lib{n}.so",
                (STORAGE % (size, n)).replace("kept", f"kept{n}"),
                "-shared",
                "-fPIC",
            )
        )
        for n, size in enumerate(sizes)
    ]
    (box.folder / "alias").symlink_to(build(box.folder / "program", INTROSPECT, "-pthread"))
    script = box.folder / "script"
    script.write_text('#!/bin/sh\necho "$0" "$@" "$GLIBC_TUNABLES"\n')
    script.chmod(0o755)
    preload = {"LD_PRELOAD": ":".join(libraries), "GLIBC_TUNABLES": "glibc.malloc.check=0"}

    plain = box.run("./alias", "x y", "", check=False, **preload)
    assert plain.returncode == 7
    assert outcome(box.run("./alias", "x y", "", check=False, LD_AUDIT=AUDIT, **preload)) == outcome(plain)
    assert box.run("./script", "a", LD_AUDIT=AUDIT, **preload).stdout.startswith(
        "./script a glibc.malloc.check=0:"
    )


@needs_the_tunable
def test_restarted_program_keeps_its_name_and_arguments_however_it_was_started(box):
    library = build(box.folder / "lib0.so", STORAGE % (8192, 0), "-shared", "-fPIC")
    program = build(box.folder / "program", INTROSPECT, "-pthread")
    linker = re.search(r"interpreter: (\S+)]", box.run("readelf", "-l", program).stdout)[1]
    for name, line in [("script", program), ("with-option", f"{program} -x y"), ("nested", "./script")]:
        (box.folder / name).write_text(f"#!{line}\n")
        (box.folder / name).chmod(0o755)
    in_memory = f"""
        import os
        os.write(file := os.memfd_create("program"), open("{program}", "rb").read())
        os.execve(file, ["name", "a"], os.environ)"""
    commands = [
        ["./script", "./script", ""],
        ["./with-option", "a"],
        ["./nested", "a"],
        [linker, program, "", "x" * 10_000],
        [linker, "--library-path", box.folder, program, "a"],
    ]
    for command in commands:
        plain = box.run(*command, check=False, LD_PRELOAD=library)
        assert plain.returncode == 7
        assert outcome(box.run(*command, check=False, LD_PRELOAD=library, LD_AUDIT=AUDIT)) == outcome(plain)
    done = box.python(in_memory, check=False, LD_PRELOAD=library, LD_AUDIT=AUDIT)
    assert done.returncode == 7 and done.stdout.endswith(" [name] [a]")


@needs_the_tunable
@pytest.mark.parametrize(("use", "is_restarted"), [("*f0()", False), ("*kept", True)])
def test_only_storage_that_is_reached_by_a_fixed_offset_causes_a_restart(box, use, is_restarted):
    """A program reaches a library's variable so. NVIDIA's runtime keeps its 4 KiB to itself."""
    text = "__thread char kept[4096]; char *f0(void) { return kept; }"
    dialect = "-mtls-dialect=" + {"x86_64": "gnu", "aarch64": "trad"}[os.uname().machine]
    library = build(box.folder / "lib0.so", text, "-shared", "-fPIC", dialect)
    source = f"""
        #include <stdlib.h>
        extern __thread char kept[]; char *f0(void);
        int main(void) {{ return {use} + (getenv("GLIBC_TUNABLES") != NULL); }}"""
    done = box.run(build(box.folder / "program", source, library), check=False, LD_AUDIT=AUDIT)
    assert outcome(done) == (is_restarted, "", "")


def test_ldd_lists_the_drivers_own_file(box):
    program = box.compile("int cuInit(unsigned); int main(void) { return cuInit(0); }")
    plain, capped = (re.sub(r"\(0x.*", "", box.run("ldd", program, LD_AUDIT=m).stdout) for m in (None, AUDIT))
    assert "libcuda.so.1" in plain and capped == plain


def test_module_that_cannot_find_its_folder_says_so_and_the_program_runs(box):
    (box.folder / "other-name.so").symlink_to(AUDIT)
    done = box.run("echo", "ran", LD_AUDIT=box.folder / "other-name.so")
    assert done.stdout == "ran\n" and "NOT capped" in done.stderr


def test_program_with_little_thread_storage_keeps_its_environment(box):
    assert box.run("env", "-i", f"LD_AUDIT={AUDIT}", "env").stdout == f"LD_AUDIT={AUDIT}\n"


def test_files_that_only_look_like_the_driver_are_passed_over(box):
    """The linker skips a library for another machine, and reports a damaged one."""
    folder = box.folder / "first"
    folder.mkdir()
    real = bytearray((box.machine.library_folder / "libcuda.so.1").read_bytes())
    command = [sys.executable, "-S", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    path = {"LD_LIBRARY_PATH": f"{folder}:{box.machine.library_folder}"}
    for content, status in [(real[:4] + b"\1" + real[5:], 0), (b"", 1), (real[:70], 1), (b"text" * 99, 1)]:
        (folder / "libcuda.so.1").write_bytes(content)
        plain = box.run(*command, check=False, **path)
        assert plain.returncode == status
        assert outcome(box.run(*command, check=False, LD_AUDIT=AUDIT, **path)) == outcome(plain)


def test_shims_need_nothing_but_glibc_2_28():
    libraries = [*LIB.glob("libgpuquota-*.so"), *LIB.glob("front/*"), *LIB.glob("refusal/*")]
    assert len(libraries) >= 6
    for library in libraries:
        headers = subprocess.check_output(["objdump", "-p", library], text=True)
        for version in re.findall(r"GLIBC_(\S+)", headers):
            assert tuple(map(int, version.split("."))) <= (2, 28), library
        for needed in re.findall(r"NEEDED\s+(\S+)", headers):
            assert re.match(r"lib(c|dl|pthread)\.so|ld-linux|(lib)?gpuquota-", needed), library
        assert not re.search("RPATH|RUNPATH", headers), library


@pytest.mark.frameworks
def test_torch_imports_and_is_capped_under_the_audit_module_alone(box):
    box.serve()
    source = "import torch; print(torch.cuda.mem_get_info()[1])"
    search_path = os.pathsep.join(sys.path)
    done = box.run(sys.executable, "-S", "-c", source, limit="1GiB", LD_AUDIT=AUDIT, PYTHONPATH=search_path)
    assert done.stdout == f"{1 << 30}\n"

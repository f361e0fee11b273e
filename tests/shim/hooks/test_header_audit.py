"""Every function of the installed cuda.h is hooked, or listed in unhooked.toml with its reason."""

import re
import subprocess
import tomllib
from collections import Counter
from importlib import resources
from pathlib import Path

import pytest

from support.box import cuda_include

GROUPS = [
    group
    for groups in tomllib.loads(Path(__file__).with_name("unhooked.toml").read_text()).values()
    for group in groups
]
LISTED = Counter(name for group in GROUPS for name in group["functions"].split())


def output(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def declared(extra=""):
    """The driver's own view of the header, which has every version and per-thread form under its symbol."""
    flags = ["-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", "-isystem", cuda_include()]
    source = output("cc", *flags, "-", text=f"#include <cuda.h>\n{extra}")
    return set(re.findall(r"\bCUresult\s+(cu[A-Z]\w*)\s*\(", source))


@pytest.fixture(scope="module")
def hooked():
    shim = resources.files("gpuquota") / "lib" / "libgpuquota-cuda.so"
    return set(re.findall(r" (cu[A-Z]\w*)$", output("nm", "-D", "--defined-only", str(shim)), re.MULTILINE))


def base(name):
    return re.sub(r"_pt(sz|ds)$", "", name)


def unaccounted(functions, hooked):
    return sorted(name for name in functions - hooked if base(name) not in LISTED)


def test_every_function_is_hooked_or_has_a_reason(hooked):
    functions = declared()
    assert {"cuMemAlloc", "cuMemAlloc_v2", "cuMemAllocAsync_ptsz", "cuCtxCreate_v3"} <= functions
    assert unaccounted(functions, hooked) == [], "hook each, or list it in unhooked.toml"


def test_a_new_release_cannot_add_a_function_or_a_version_unnoticed(hooked):
    new = ["cuMemAllocAsync_v2_ptsz", "cuMemAlloc_v3", "cuStreamCreate_v2", "cuTensorCreate"]
    header = "".join(f"CUresult CUDAAPI\n{name} (size_t bytes);" for name in new)
    assert unaccounted(declared(header) - declared(), hooked) == new


def test_each_listed_function_has_one_reason():
    assert all(group["reason"].strip() for group in GROUPS)
    assert [name for name, count in LISTED.items() if count > 1] == []


def test_kernel_launches_and_copies_are_not_hooked(hooked):
    assert [name for name in hooked if name.startswith(("cuLaunch", "cuMemcpy", "cuMemset"))] == []

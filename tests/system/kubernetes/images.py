"""Images made by hand, so that none is pulled."""

import hashlib
import json
import platform
import re
import shutil
import sys
import tarfile
from pathlib import Path

from support import ROOT
from support.box import GPUQUOTA, cuda_include
from system.kubernetes import nvidia
from system.kubernetes.node import BUSYBOX

PAUSE, WORKLOAD, OURS = (f"localhost/{name}:test" for name in ("pause", "workload", "gpuquota"))
# gpuquota's image is this machine's Python and this checkout, which runtime.py mounts into it.
LENT = {OURS: sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT)})}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_GLIBC = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")


def build_probe(box):
    source, program = Path(__file__).with_name("probe.c"), box.folder / "probe"
    box.run("cc", "-Wall", "-Wextra", "-Werror", "-isystem", cuda_include(), source, "-o", program, "-ldl")
    return program


def _copy(source, root, target):
    (root / target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, root / target)


def _pause(box, root):
    _copy(BUSYBOX, root, "bin/sleep")
    return {"Entrypoint": ["/bin/sleep", "1000000"]}


def _workload(box, root):
    """busybox, glibc and the probe: nothing of gpuquota's, and no driver."""
    _copy(BUSYBOX, root, "bin/busybox")
    for name in set(box.run(BUSYBOX, "--list").stdout.split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    _copy(box.folder / "probe", root, "bin/probe")
    linked = box.run("ldd", box.folder / "probe", LD_PRELOAD=None).stdout
    libc, linker = (Path(re.search(rf"(/\S*/{name}\S*) \(", linked)[1]) for name in ("libc.so", "ld-"))
    for path in (linker, *map(libc.with_name, _GLIBC)):
        _copy(path, root, path.relative_to("/"))
    return {"Env": ["PATH=/bin", f"LD_LIBRARY_PATH={nvidia.LIBRARIES}"]}


def _ours(box, root):
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("etc", "tmp", "usr"):
        (root / name).mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    env = [f"PATH={Path(GPUQUOTA).parent}:/usr/bin", f"LD_LIBRARY_PATH={nvidia.LIBRARIES}"]
    return {"Env": env}


def build(box):
    """Returns one archive of all three, as `docker save` would write it."""
    folder, manifest = box.folder / "images", []
    architecture = _ARCHITECTURES[platform.machine()]
    for number, (name, fill) in enumerate({PAUSE: _pause, WORKLOAD: _workload, OURS: _ours}.items()):
        root, layer = folder / "root", folder / f"{number}.tar"
        root.mkdir(parents=True)
        config = {"os": "linux", "architecture": architecture, "config": fill(box, root)}
        with tarfile.open(layer, "w") as archive:
            archive.add(root, ".")
        shutil.rmtree(root)
        digest = hashlib.sha256(layer.read_bytes()).hexdigest()
        config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
        (folder / f"{number}.json").write_text(json.dumps(config))
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": [layer.name]})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return shutil.make_archive(folder, "tar", folder)

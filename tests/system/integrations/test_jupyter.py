"""Real kernels, through jupyter_client."""

import json
import os
from pathlib import Path

import pytest

from support import GiB
from support.puppet import PROGRAM

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]

SERVER = """
import json, os, sys
from jupyter_client.manager import KernelManager

kernel_name, cells = sys.argv[1], json.loads(sys.argv[2])
kernels = {}
for notebook, cell in cells:
    if notebook not in kernels:
        manager = KernelManager(kernel_name=kernel_name, transport="ipc", ip=f"{os.getcwd()}/{len(kernels)}")
        manager.start_kernel(env=os.environ | {"JPY_SESSION_NAME": f"/home/{notebook}.ipynb"})
        kernels[notebook] = manager, manager.client()
        kernels[notebook][1].wait_for_ready(90)
    texts = []
    def keep(message):
        content = message["content"]
        texts.append(content.get("evalue") or (content["text"] if content.get("name") == "stdout" else ""))
    kernels[notebook][1].execute_interactive(cell, output_hook=keep, timeout=90)
    print(json.dumps("".join(texts)))
for manager, _ in kernels.values():
    manager.shutdown_kernel(now=True)
"""
OPEN = "import puppet_main as cuda; cuda.open_context()\n"
TAKE = "print(cuda.try_alloc(3 << 30)[0])"
JOBS = """
import gpuquota
print(sorted((j.name, j.user, j.gpus[0].limit_bytes) for j in gpuquota.Client().status().jobs))
"""


def notebooks(box, kernel_name, cells, **variables):
    variables |= {"PYTHONPATH": Path(PROGRAM).parent, "HOME": box.folder, "XDG_DATA_HOME": None}
    output = box.python(SERVER, kernel_name, json.dumps(cells), **variables).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_each_kernel_has_its_own_limit_which_the_extension_shows_and_changes(box):
    guide = box.gpuquota(
        "integrate", "jupyter", "--user", "--limit", "2GiB", HOME=box.folder, XDG_DATA_HOME=None
    )
    box.run("sh", "-ec", guide.stdout)
    cells = {
        ("fit", "%gpuquota"): 'Job "fit" has a limit of 2.0 GiB, and has not used a GPU yet.\n',
        ("fit", OPEN + TAKE): "2\n",
        ("fit", "%gpuquota 4GiB"): 'Job "fit" uses 256 MiB of its 4.0 GiB limit on GPU 0 (peak 256 MiB).\n',
        ("fit", TAKE): "0\n",
        ("plot", "%gpuquota 1GiB"): 'Job "plot" has a limit of 1.0 GiB, and has not used a GPU yet.\n',
        ("plot", "%gpuquota 8"): "",
        ("plot", OPEN + JOBS): f"[('fit', 'root', {4 * GiB}), ('plot', 'root', {GiB})]\n",
    }
    # The server is itself a job of the same size, which its kernels must not join.
    assert notebooks(box, "gpuquota-2gib", list(cells), limit="2GiB") == list(cells.values())


def test_kernel_agrees_to_parking_with_its_first_limit(box):
    agreed = "import gpuquota; print(gpuquota.Client().status().jobs[0].park_after_seconds)"
    cells = [("a", "%load_ext gpuquota\n%gpuquota 2GiB --park-after 10m"), ("a", OPEN + agreed)]
    assert notebooks(box, "python3", cells)[1] == "600.0\n"


def test_hub_setting_gives_each_plain_kernel_the_limit(box):
    from jupyterhub.spawner import Spawner
    from traitlets.config import PyFileConfigLoader

    setting = box.gpuquota("integrate", "jupyter", "--limit", "2GiB", "--file", "jupyterhub_config.py").stdout
    (box.folder / "hub.py").write_text(setting)
    spawner = Spawner(config=PyFileConfigLoader("hub.py", os.fspath(box.folder)).load_config())

    cells = [("a", OPEN + TAKE), ("b", OPEN + JOBS)]
    jobs = f"[('a', 'root', {2 * GiB}), ('b', 'root', {2 * GiB})]\n"
    assert notebooks(box, "python3", cells, **spawner.environment) == ["2\n", jobs]

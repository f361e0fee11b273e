"""Edits a container's OCI config before crun reads it: `runtime.py SETTINGS HANDLER CRUN_ARGUMENT...`.

It does for simulated cards what NVIDIA's runtime and the kernel do for real ones, and lends the hand-made
images the folders that they would otherwise have to hold.
"""

import json
import re
import sys
from pathlib import Path


def bind(source, target, mode):
    return {"source": source, "destination": target, "type": "bind", "options": ["bind", mode]}


def edit(config, settings, handler):
    config["ociVersion"] = "1.0.2"  # the newest that crun 1.8 takes
    env, devices = config["process"].setdefault("env", []), config["linux"].setdefault("devices", [])
    lent = settings["lent"].get(config["annotations"].get("io.kubernetes.cri.image-name"), [])
    config["mounts"] += [bind(folder, folder, "ro") for folder in lent]

    if handler == "nvidia" and "NVIDIA_VISIBLE_DEVICES=all" in env:
        edits = settings["all"]
        env += edits["env"]
        config["mounts"] += [
            bind(m["hostPath"], m["containerPath"], m["options"][0]) for m in edits["mounts"]
        ]
        null = {"type": "c", "major": 1, "minor": 3, "fileMode": 0o666}
        devices += [null | {"path": node["path"]} for node in edits["deviceNodes"]]
    config["mounts"].sort(key=lambda mount: mount["destination"].count("/"))  # so that none hides another

    # A container can open only the cards whose device files it has.
    if cards := sorted(re.findall(r"/dev/nvidia(\d+)", " ".join(device["path"] for device in devices))):
        env.append(f"GPUQUOTA_SIM_CARDS={','.join(cards)}")


if __name__ == "__main__":
    path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    config = json.loads(path.read_text())
    edit(config, json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
    path.write_text(json.dumps(config))

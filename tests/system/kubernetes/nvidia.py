"""A stand-in for the CDI spec that `nvidia-ctk cdi generate` writes, with the simulated driver in it."""

import yaml

SPEC = "/etc/cdi/nvidia.yaml"
LIBRARIES = "/run/nvidia/driver"  # the images' linker looks here, in place of the spec's ldconfig hook


def _device_files(*suffixes):
    return [{"path": f"/dev/nvidia{suffix}", "hostPath": "/dev/null"} for suffix in suffixes]


def _common_edits(machine):
    def mount(source, target, mode):
        options = [mode, "nosuid", "nodev", "rbind", "rprivate"]
        return {"hostPath": str(source), "containerPath": target, "options": options}

    names, cards = ("libcuda.so.1", "libnvidia-ml.so.1"), machine.env["GPUQUOTA_SIM"]
    mounts = [mount((machine.library_folder / name).resolve(), f"{LIBRARIES}/{name}", "ro") for name in names]
    return {
        "deviceNodes": _device_files("ctl"),
        "env": ["NVIDIA_VISIBLE_DEVICES=void", f"GPUQUOTA_SIM={cards}"],
        "mounts": [*mounts, mount(cards, cards, "rw")],
    }


def edits_for_all(machine):
    return _common_edits(machine) | {"deviceNodes": _device_files("ctl", *range(len(machine.gpus)))}


def spec(machine):
    cards = range(len(machine.gpus))
    names = {name: [card] for card in cards for name in (str(card), machine.uuid(card))} | {"all": cards}
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": _device_files(*own)}} for name, own in names.items()
    ]
    head = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu"}
    whole = head | {"devices": devices, "containerEdits": _common_edits(machine)}
    return yaml.safe_dump(whole, explicit_start=True)

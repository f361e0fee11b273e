"""The parts of the driver that need its extra, but no cluster."""

import json
import os
from pathlib import Path

import pytest
import yaml

from gpuquota.clients.kubernetes import allocation, nvidia
from gpuquota.clients.kubernetes.broker import Broker
from gpuquota.clients.kubernetes.specs import Specs
from gpuquota.quota import messages
from gpuquota.quota.errors import Error, InvalidValue
from support import GiB

pytestmark = pytest.mark.kubernetes


def result(request="gpu", device="gpu-a", memory="4Gi", **more):
    place = {"driver": "gpuquota", "pool": f"node/{device}", "device": device}
    return place | {"request": request, "consumedCapacity": {"memory": memory}} | more


def config(text, source="FromClaim", driver="gpuquota", **more):
    return {"source": source, "opaque": {"driver": driver, "parameters": yaml.safe_load(text)}} | more


def read(results=None, configs=()):
    devices = {"results": results or [result()], "config": list(configs)}
    status = {"allocation": {"devices": devices}, "reservedFor": [{"name": "train"}]}
    return allocation.read(
        {"metadata": {"uid": "1", "namespace": "a", "name": "b"}, "status": status}, "node"
    )


def test_memory_is_added_up_by_gpu_and_devices_keep_their_requests():
    results = [result(), result("big/second", memory="1500m"), result("other", "gpu-b", "2G")]
    claim, devices = read([*results, result("network", driver="another")])
    assert claim.limits == {"GPU-a": 4 * GiB + 1, "GPU-b": 2_000_000_000}
    assert [(device.request, device.name) for device in devices] == [
        ("gpu", "gpu-a"),
        ("big", "gpu-a"),
        ("other", "gpu-b"),
    ]


def test_claims_parameters_override_the_classes_however_they_are_spelled():
    configs = [
        config("{apiVersion: v1, kind: Job, onLimit: wait, park-after: 90, hold: yes, priority: null}"),
        config("{on_limit: fail, request: 2G, priority: low}", "FromClass"),
        config("{sharing: none}", driver="another"),
        config("{wait: 1m}", requests=["gpu/not-chosen"]),
    ]
    expected = {"on_limit": "wait", "park_after": "90s", "hold": "true", "request": "1953125KiB"}
    assert read(configs=configs)[0].options == expected


@pytest.mark.parametrize(
    ("results", "parameters", "cause"),
    [
        (None, "{parkAftr: 1m}", 'no parameter "parkAftr"'),
        (None, "{timeLimit: 1h}", "activeDeadlineSeconds"),
        (None, "{request: 2}", "parameter request.*too small"),
        (None, "{spill: {host: 1Gi}}", "spill takes one value"),
        (None, "{onLimit: wait, on_limit: fail}", "given twice"),
        ([result(adminAccess=True)], "{}", "adminAccess"),
        ([result(consumedCapacity=None)], "{}", "DRAConsumableCapacity"),
        ([result(pool="elsewhere/gpu-a")], "{}", "not reserved"),
    ],
)
def test_claim_that_cannot_be_a_job_names_the_cause(results, parameters, cause):
    with pytest.raises(InvalidValue, match=cause):
        read(results, [config(parameters)])


def test_nvidias_device_must_be_in_one_readable_spec(tmp_path):
    folders = static, dynamic = tmp_path / "etc", tmp_path / "run"
    spec = {"kind": "nvidia.com/gpu", "devices": [{"name": 0}, {"name": "GPU-a"}]}
    static.mkdir()
    (static / "broken.yaml").write_text("kind: [")
    (static / "ignored.yml").write_text(yaml.safe_dump(spec))
    with pytest.raises(Error, match=r"gpu=GPU-a.*broken\.yaml could not be read.*nvidia-ctk cdi generate"):
        nvidia.check(["GPU-a"], folders)

    dynamic.mkdir()
    (static / "nvidia.yaml").write_text(yaml.safe_dump(spec))
    (dynamic / "nvidia.json").write_text(json.dumps(spec, indent="\t"))
    nvidia.check(["GPU-a"], folders)
    (dynamic / "nvidia.yaml").write_text(yaml.safe_dump(spec))
    with pytest.raises(Error, match=r"nvidia\.json and .*nvidia\.yaml"):
        nvidia.check(["GPU-a"], folders)


def test_a_claim_keeps_its_copy_of_the_shim_over_an_upgrade(box, monkeypatch, request):
    box.serve()
    monkeypatch.setenv("GPUQUOTA_DIR", box.machine.env["GPUQUOTA_DIR"])
    module, copies, cdi = box.folder / "lib/libgpuquota-audit.so", box.folder / "plugin", box.folder / "cdi"
    monkeypatch.setattr("gpuquota.clients.kubernetes.specs.library_path", lambda _: str(module))
    module.parent.mkdir()
    copies.mkdir()
    umask = os.umask(0o077)
    request.addfinalizer(lambda: os.umask(umask))
    broker = Broker()
    specs = Specs(cdi, copies, broker.folder)

    def prepare(uid, release):
        module.write_text(release)
        claim = messages.Claim(uid, "team", uid, "train", {box.machine.uuid(0): GiB}, {"park_after": "1m"})
        specs.write(claim, broker.claim(claim))
        assert specs.claim(uid) == claim
        edits = json.loads((cdi / f"gpuquota-{uid}.json").read_text())["devices"][0]["containerEdits"]
        assert {"GPUQUOTA_LIMIT=1GiB", "GPUQUOTA_JOB_PARKS=1"} <= set(edits["env"])
        return Path(edits["mounts"][1]["hostPath"], module.name)

    first, again, second = prepare("a", "old"), prepare("a", "new"), prepare("b", "new")
    assert (first.read_text(), again, second.read_text()) == ("old", first, "new")
    assert first.stat().st_mode & first.parent.stat().st_mode & 0o005 == 0o005

    specs.remove("a")
    (cdi / "gpuquota-c.json").write_text("{")
    with pytest.raises(Error, match="damaged"):
        specs.remove_old_copies()
    specs.remove("c")
    specs.remove_old_copies()
    assert first.exists()  # a container may outlive its claim
    for module in (first, second):
        os.utime(module.parent, (0, 0))  # before the boot
    specs.remove_old_copies()
    assert list(copies.iterdir()) == [second.parent]

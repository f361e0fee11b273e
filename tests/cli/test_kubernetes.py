"""The manifests for Kubernetes. tests/system/kubernetes applies them to a cluster."""

import pytest
import yaml

pytestmark = pytest.mark.cardless


def printed(box, *flags):
    documents = yaml.safe_load_all(box.gpuquota("integrate", "kubernetes", *flags).stdout)
    return {document["kind"]: document for document in documents}


def test_kubelets_folder_stays_text_in_the_manifests(box):
    folder = '/srv/"k" #1, {é} $(HOME)'
    pod = printed(box, "--kubelet-dir", f"{folder}/", "--runtime-class", "123")["DaemonSet"]["spec"][
        "template"
    ]
    driver = pod["spec"]["containers"][1]
    assert pod["spec"]["runtimeClassName"] == "123"
    assert driver["command"][-1] == '/srv/"k" #1, {é} $$(HOME)'
    paths = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    assert paths["registry"] == f"{folder}/plugins_registry"
    assert all(mount["mountPath"] == paths[mount["name"]] for mount in driver["volumeMounts"])


def test_node_broker_leaves_out_the_broker_and_what_only_it_needs(box):
    pod = printed(box, "--node-broker")["DaemonSet"]["spec"]["template"]["spec"]
    (driver,) = pod["containers"]
    assert not {"hostPID", "runtimeClassName"} & pod.keys()
    assert [volume["name"] for volume in pod["volumes"]] == [
        mount["name"] for mount in driver["volumeMounts"]
    ]


def test_allow_count_leaves_out_only_the_admission_policy(box):
    left_out = printed(box).keys() - printed(box, "--allow-count").keys()
    assert left_out == {"ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["kubernetes", "--limit", "4GiB"], "--limit means nothing for kubernetes"),
        (["docker", "--runtime-class", ""], "--runtime-class means nothing for docker"),
        (["kubernetes", "--node-broker", "--runtime-class", "nvidia"], "not allowed with"),
        (["kubernetes", "--image", ""], "not the name of an image"),
        (["kubernetes", "--kubelet-dir", "kubelet"], "not an absolute path"),
    ],
)
def test_flag_that_makes_no_sense_is_refused(box, arguments, cause):
    done = box.gpuquota("integrate", *arguments, check=False)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_without_the_extra_the_manifests_are_printed_and_the_driver_says_what_to_install(box):
    code = "import sys; sys.modules.update(grpc=None, kubernetes=None, yaml=None, google=None)\n"
    code += "from gpuquota.cli.main import main; main({})"
    assert "kind: DaemonSet" in box.python(code.format(["integrate", "kubernetes"])).stdout
    done = box.python(code.format(["kubernetes", "--node", "a"]), check=False)
    assert done.returncode == 1 and "pip install '.[kubernetes]'" in done.stderr

"""The DRA driver: it offers the broker's GPUs to Kubernetes, and makes each claim on them a job.

`integrate kubernetes` imports these names, and must work without the extra.
"""

NAME = "gpuquota"  # of the driver, its DeviceClass and all else that a cluster has of it
CAPACITY = "memory"
NODE_VARIABLE = "NODE_NAME"
KUBELET_FOLDER = "/var/lib/kubelet"
STATIC_CDI_FOLDER, CDI_FOLDER = "/etc/cdi", "/var/run/cdi"


def plugin_folder(kubelet_folder: str) -> str:
    return f"{kubelet_folder}/plugins/{NAME}"


def registry_folder(kubelet_folder: str) -> str:
    return f"{kubelet_folder}/plugins_registry"

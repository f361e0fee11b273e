"""Runs the DRA driver of one node, until SIGTERM. Pods outlive it, still capped.

It offers the GPUs of the node's broker to Kubernetes, and makes each claim on them a job.
`gpuquota integrate kubernetes` prints the DaemonSet that runs it. Outside a pod it reads KUBECONFIG.
"""

import argparse
import os

from gpuquota.cli.output import say
from gpuquota.clients.kubernetes import KUBELET_FOLDER, NODE_VARIABLE
from gpuquota.quota.errors import Error
from gpuquota.quota.text import quoted

EXAMPLES = """\
  KUBECONFIG=/etc/gpuquota/kubeconfig gpuquota kubernetes --node gpu-1
"""

_EXTRA = ("google", "grpc", "kubernetes", "urllib3", "yaml")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--node", metavar="NAME", help=f"this node's name (default: ${NODE_VARIABLE})")
    add_kubelet_dir(parser)


def add_kubelet_dir(parser: argparse.ArgumentParser, prefix: str = "") -> None:
    text = f"{prefix}the kubelet's --root-dir (default: {KUBELET_FOLDER})"
    parser.add_argument("--kubelet-dir", metavar="FOLDER", type=_absolute, help=text)


def main(options: argparse.Namespace) -> int:
    try:
        from gpuquota.clients.kubernetes.daemon import serve
    except ModuleNotFoundError as error:
        if str(error.name).split(".")[0] not in _EXTRA:
            raise
        raise Error("this needs an extra. In a clone, run: pip install '.[kubernetes]'") from None
    if not (node := (options.node or os.environ.get(NODE_VARIABLE, "")).strip()):
        raise argparse.ArgumentError(None, f"name this node with --node, or in {NODE_VARIABLE}")
    serve(node, options.kubelet_dir or KUBELET_FOLDER, say)
    return 0


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise argparse.ArgumentTypeError(f"{quoted(path)} is not an absolute path, like {KUBELET_FOLDER}")
    return os.path.normpath(path)

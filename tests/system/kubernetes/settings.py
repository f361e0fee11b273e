"""The files and command lines of Kubernetes' and containerd's programs."""

import json
import shlex
import sys

from system.kubernetes import images, nvidia, runtime
from system.kubernetes.node import ADDRESS, API_ADDRESS, NAME, PROGRAMS

ACCOUNT = "system:serviceaccount:gpuquota:gpuquota"
AUDIT_LOG = "/var/log/audit.log"
_GATES = "--feature-gates=DRAConsumableCapacity=true"
_KEY, _CERTIFICATE = "/etc/cluster.key", "/etc/cluster.crt"  # one pair for TLS and for accounts' tokens
_HELPER = f"{_GATES} --kubeconfig=/etc/admin.conf --leader-elect=false --secure-port=0"

COMMANDS = {
    "etcd": "etcd --data-dir=/var/lib/etcd --logger=zap --log-level=warn --election-timeout=500",
    "containerd": "containerd --config=/etc/containerd.toml",
    "apiserver": f"""kube-apiserver {_GATES} --etcd-servers=http://127.0.0.1:2379
        --bind-address={API_ADDRESS} --advertise-address={API_ADDRESS} --secure-port=443
        --service-cluster-ip-range=192.0.2.0/25 --endpoint-reconciler-type=none
        --tls-cert-file={_CERTIFICATE} --tls-private-key-file={_KEY} --token-auth-file=/etc/tokens.csv
        --service-account-key-file={_KEY} --service-account-signing-key-file={_KEY}
        --service-account-issuer=https://{API_ADDRESS} --kubelet-preferred-address-types=InternalIP
        --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
        --audit-policy-file=/etc/audit.json --audit-log-path={AUDIT_LOG}""",
    "controllers": f"""kube-controller-manager {_HELPER} --root-ca-file={_CERTIFICATE}
        --kube-api-qps=200 --kube-api-burst=200""",
    "scheduler": f"kube-scheduler {_HELPER}",
    "kubelet": f"""kubelet {_GATES} --config=/etc/kubelet.json --kubeconfig=/etc/kubelet.conf
        --node-ip={ADDRESS}""",
}
MAKE_KEY = f"""openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster
    -addext subjectAltName=IP:{API_ADDRESS} -addext keyUsage=digitalSignature,keyCertSign
    -keyout {_KEY} -out {_CERTIFICATE}"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "clusterDNS": ["192.0.2.10"],
    "volumePluginDir": "/var/lib/volume-plugins",
    "syncFrequency": "2s",  # how soon a failed claim is tried again
    "nodeStatusUpdateFrequency": "2s",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}

_CONTAINERD = f"""
version = 2
disabled_plugins = [
    "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.overlayfs", "io.containerd.snapshotter.v1.zfs",
    "io.containerd.internal.v1.opt",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
enable_cdi = true
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/etc/cni/bin", conf_dir = "/etc/cni/net.d" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", options.BinaryName = "/etc/runtimes/runc" }}
runtimes.nvidia = {{ runtime_type = "io.containerd.runc.v2", options.BinaryName = "/etc/runtimes/nvidia" }}
"""

# A network plugin that connects nothing: a pod's own network namespace stays empty.
_CNI_RESULT = {"cniVersion": "1.0.0", "ips": [{"address": "192.0.2.200/32"}]}


def _kubeconfig(token):
    server = {"server": f"https://{API_ADDRESS}", "certificate-authority": _CERTIFICATE}
    return {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def _runtime(handler):
    edit = shlex.join([sys.executable, "-IS", runtime.__file__, "/etc/runtimes/settings.json", handler])
    libraries = next(PROGRAMS.glob("debian/**/libyajl.so.2")).parent
    return f"""#!/bin/sh
        case " $* " in *" create "*) {edit} "$@" || exit ;; esac
        LD_LIBRARY_PATH={shlex.quote(str(libraries))} exec crun --cgroup-manager=disabled "$@"
        """


def write(node):
    machine = node.box.machine
    audit = [{"level": "Metadata", "users": [ACCOUNT], "omitStages": ["RequestReceived"]}]
    documents = {
        "/etc/admin.conf": _kubeconfig("admin"),
        "/etc/kubelet.conf": _kubeconfig("kubelet"),
        "/etc/kubelet.json": _KUBELET,
        "/etc/audit.json": {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": audit},
        "/etc/cni/net.d/0.conf": {"cniVersion": "1.0.0", "name": "none", "type": "loopback"},
        "/etc/runtimes/settings.json": {"lent": images.LENT, "all": nvidia.edits_for_all(machine)},
    }
    for path, document in documents.items():
        node.write(path, json.dumps(document))
    node.write(
        "/etc/tokens.csv", f"admin,admin,1,system:masters\nkubelet,system:node:{NAME},2,system:nodes\n"
    )
    node.write("/etc/hosts", f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n")
    node.write("/etc/containerd.toml", _CONTAINERD)
    node.write("/etc/cni/bin/loopback", f"#!/bin/sh\necho '{json.dumps(_CNI_RESULT)}'\n", 0o755)
    node.write(nvidia.SPEC, nvidia.spec(machine))
    for handler in ("runc", "nvidia"):
        node.write(f"/etc/runtimes/{handler}", _runtime(handler), 0o755)

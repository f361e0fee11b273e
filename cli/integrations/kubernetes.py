"""The DRA driver as a DaemonSet, with its rights, its DeviceClass and a pod to try it."""

import json
import textwrap

import gpuquota
from gpuquota.cli.integrations.guide import Choices, Guide, one_line
from gpuquota.clients import kubernetes
from gpuquota.quota.folder import SYSTEM_FOLDER, SYSTEM_STATE

_RBAC = """\
apiVersion: v1
kind: Namespace
metadata:
  name: gpuquota
  labels: {pod-security.kubernetes.io/enforce: privileged}  # for the node's folders and pids
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuquota, namespace: gpuquota}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuquota}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}  # so that a node's slices go when it does
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuquota}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuquota}
subjects:
  - {kind: ServiceAccount, name: gpuquota, namespace: gpuquota}
"""

_DAEMON_SET = """\
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpuquota, namespace: gpuquota}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuquota}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuquota}
    spec:
      nodeSelector: {gpuquota: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      serviceAccountName: gpuquota
      priorityClassName: system-node-critical
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
"""

_BROKER = """\
- name: broker
  image: {image}
  imagePullPolicy: IfNotPresent
  command: [gpuquota, serve]
  env:
    - {{name: NVIDIA_VISIBLE_DEVICES, value: all}}
    - {{name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}}
  startupProbe:  # so that a rollout with a bad config stops at the first node
    exec: {{command: [gpuquota, quota]}}
    periodSeconds: 2
    timeoutSeconds: 10
    failureThreshold: 90
  resources:
    requests: {{cpu: 100m, memory: 256Mi}}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {{drop: [ALL], add: [KILL]}}  # for `gpuquota stop`
    appArmorProfile: {{type: Unconfined}}  # the usual profile lets no signal reach the node's own jobs
  volumeMounts:
    - {{name: sockets, mountPath: {sockets}}}
    - {{name: state, mountPath: {state}}}
    - {{name: config, mountPath: /etc/gpuquota, readOnly: true}}
    - {{name: scratch, mountPath: /tmp}}
"""

_DRIVER = """\
- name: driver
  image: {image}
  imagePullPolicy: IfNotPresent
  command: [gpuquota, kubernetes, --kubelet-dir, {kubelet}]
  env:
    - {{name: {node}, valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}}}
    - {{name: NVIDIA_VISIBLE_DEVICES, value: void}}
  resources:
    requests: {{cpu: 50m, memory: 192Mi}}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {{drop: [ALL]}}
  volumeMounts:  # at the node's own paths, which the driver hands to the container runtime
"""

_CLASS = """\
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpuquota}
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpuquota"'}
"""

_POLICY = """\
# The scheduler of Kubernetes 1.34 crashes on one request for several shared devices, so this refuses it.
# It covers each DeviceClass whose name starts with gpuquota. From 1.35, leave it out with --allow-count.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuquota}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
  variables:
    - {name: spec, expression: "dyn(object).spec.?spec.orValue(object.spec)"}
  validations:
    - expression: >-
        variables.spec.?devices.?requests.orValue([]).all(request,
        request.?firstAvailable.orValue([request.?exactly.orValue({})]).all(choice,
        !choice.?deviceClassName.orValue("").startsWith("gpuquota") || choice.?count.orValue(0) == 1))
      message: >-
        a request for several GPUs would crash the scheduler of Kubernetes 1.34. Make one request for each
        GPU, and add constraints: [{distinctAttribute: gpuquota/uuid}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuquota}
spec: {policyName: gpuquota, validationActions: [Deny]}
"""

_EXAMPLE = """\
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {{name: gpuquota-example}}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpuquota
            capacity:
              requests: {{memory: 4Gi}}
---
apiVersion: v1
kind: Pod
metadata: {{name: gpuquota-example}}
spec:
  restartPolicy: Never
  tolerations:
    - {{key: nvidia.com/gpu, operator: Exists}}
  resourceClaims:
    - {{name: gpu, resourceClaimTemplateName: gpuquota-example}}
  containers:
    - name: example
      image: {image}  # any image will do, if it has glibc 2.28 or later
      imagePullPolicy: IfNotPresent
      resources:
        claims: [{{name: gpu}}]
      command:
        - python3
        - -c
        - |
          import ctypes
          cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
          if error := cuda.cuInit(0) or cuda.cuDeviceTotalMem_v2(ctypes.byref(size), 0):
              raise SystemExit(f"CUDA failed with error {{error}}")
          print(f"This pod's GPU has {{size.value / 2**30:g}} GiB")
"""


def guide(choices: Choices) -> Guide:
    image = _text(choices.image or f"gpuquota:{gpuquota.__version__}")
    steps = Guide()
    steps.say(
        """For `kubectl apply -f -`, on Kubernetes 1.34 or later. Before 1.36, turn on the feature gate
        DRAConsumableCapacity. Build the image from gpuquota's Containerfile. Then label each node whose
        cards gpuquota is to share. NVIDIA's own device plugin or DRA driver must not offer those cards.""",
        "kubectl label node NODE gpuquota=true\nkubectl logs gpuquota-example",
    )
    steps.files = {
        "rbac.yaml": _RBAC,
        **({} if choices.allows_count else {"policy.yaml": _POLICY}),
        "daemonset.yaml": _DAEMON_SET + textwrap.indent(_pod(choices, image), " " * 6),
        "deviceclass.yaml": _CLASS,
        "example.yaml": _EXAMPLE.format(image=image),
    }
    steps.run(*(f"---\n{text.rstrip()}" for text in steps.files.values()))
    return steps


def _pod(choices: Choices, image: str) -> str:
    kubelet = choices.kubelet_dir or kubernetes.KUBELET_FOLDER
    folders = {
        "sockets": SYSTEM_FOLDER,
        "plugin": kubernetes.plugin_folder(kubelet),
        "registry": kubernetes.registry_folder(kubelet),
        "cdi": kubernetes.CDI_FOLDER,
        "static-cdi": kubernetes.STATIC_CDI_FOLDER,
    }
    argument = _text(kubelet.replace("$", "$$"))  # the kubelet expands $(NAME) in a command
    containers = _DRIVER.format(image=image, kubelet=argument, node=kubernetes.NODE_VARIABLE)
    for name, path in folders.items():
        mode = ", readOnly: true" * (name in ("sockets", "static-cdi"))
        containers += f"    - {{name: {name}, mountPath: {_text(path)}{mode}}}\n"
    settings = volumes = ""
    if not choices.has_node_broker:
        settings = "hostPID: true  # NVML names processes by the node's pids\n"
        if runtime_class := "nvidia" if choices.runtime_class is None else choices.runtime_class:
            settings += f"runtimeClassName: {_text(runtime_class)}\n"
        containers = _BROKER.format(image=image, sockets=SYSTEM_FOLDER, state=SYSTEM_STATE) + containers
        folders["state"] = SYSTEM_STATE
        volumes = "  - {name: config, configMap: {name: gpuquota, optional: true}}  # with a config.toml\n"
        volumes += "  - {name: scratch, emptyDir: {}}\n"
    for name, path in folders.items():
        # Only the kubelet makes its registry, so a wrong --kubelet-dir shows as an event of the pod.
        kind = "Directory" if name == "registry" else "DirectoryOrCreate"
        volumes += f"  - {{name: {name}, hostPath: {{path: {_text(path)}, type: {kind}}}}}\n"
    return f"{settings}containers:\n{textwrap.indent(containers, '  ')}volumes:\n{volumes}"


def _text(value: str) -> str:
    return json.dumps(one_line(value), ensure_ascii=False)

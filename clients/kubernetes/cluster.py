"""The one gateway to the API server. Objects are plain JSON, every call has a timeout, and fails as Error."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import urllib3
from kubernetes import client, config, watch

from gpuquota.clients.kubernetes import NAME
from gpuquota.quota.errors import Error

GROUP, VERSION = "resource.k8s.io", "v1"
_SLICES = (GROUP, VERSION, "resourceslices")
_TIMEOUT_SECONDS = 10
_WATCH_SECONDS = 120  # a connection that dies in silence is noticed after this

Json = dict[str, Any]


class Missing(Error):
    """The API server says that there is no object of that name."""


class Cluster:
    def __init__(self, node: str) -> None:
        self.node = node
        self._ours = f"spec.nodeName={node},spec.driver={NAME}"
        settings = client.Configuration()
        try:
            if path := os.environ.get("KUBECONFIG"):
                config.load_kube_config(path, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
        except Exception as error:  # a malformed file raises nearly anything
            source = (
                f"KUBECONFIG ({path})" if path else "this is no pod with a token, and KUBECONFIG is unset"
            )
            raise Error(f"cannot find the API server: {source}: {error}") from None
        settings.retries = False  # the callers try again
        connection = client.ApiClient(settings)
        self._objects: Any = client.CustomObjectsApi(connection)
        self._core: Any = client.CoreV1Api(connection)

    def claim(self, namespace: str, name: str) -> Json | None:
        try:
            get = self._objects.get_namespaced_custom_object
            return dict(_call(get, GROUP, VERSION, namespace, "resourceclaims", name))
        except Missing:
            return None

    def node_uid(self) -> str:
        return str(_call(self._core.read_node, self.node).metadata.uid)

    def slices(self) -> list[Json]:
        return list(self._list()["items"])

    def create_slice(self, body: Json) -> Json:
        return dict(_call(self._objects.create_cluster_custom_object, *_SLICES, body))

    def replace_slice(self, body: Json) -> Json:
        return dict(
            _call(self._objects.replace_cluster_custom_object, *_SLICES, body["metadata"]["name"], body)
        )

    def delete_slice(self, name: str) -> None:
        with contextlib.suppress(Missing):
            _call(self._objects.delete_cluster_custom_object, *_SLICES, name)

    def watch_slices(self, on_change: Callable[[], object]) -> None:
        """For a few minutes. It calls at the start too, for what has changed while nobody watched."""
        since = self._list()["metadata"]["resourceVersion"]
        on_change()
        with _failures():
            for _ in watch.Watch().stream(
                self._objects.list_cluster_custom_object,
                *_SLICES,
                field_selector=self._ours,
                resource_version=since,
                timeout_seconds=_WATCH_SECONDS,
                _request_timeout=(_TIMEOUT_SECONDS, _WATCH_SECONDS + _TIMEOUT_SECONDS),
            ):
                on_change()

    def _list(self) -> Any:
        return _call(self._objects.list_cluster_custom_object, *_SLICES, field_selector=self._ours)


def _call(method: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    with _failures():
        return method(*arguments, **keywords, _request_timeout=_TIMEOUT_SECONDS)


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        try:
            status = dict(json.loads(error.body or ""))
        except (ValueError, TypeError):
            status = {}
        said = f"the API server answered {error.status}: {status.get('message') or error.reason}"
        if error.status != 404:
            raise Error(said) from None
        if (status.get("details") or {}).get("name"):  # a path that is not served is a 404 too
            raise Missing(said) from None
        raise Error(f"{said}. The driver needs {GROUP}/{VERSION}, of Kubernetes 1.34 or later") from None
    except urllib3.exceptions.HTTPError as error:
        raise Error(f"the API server cannot be reached: {error.__cause__ or error}") from None

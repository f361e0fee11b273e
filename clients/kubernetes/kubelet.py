"""Answers the kubelet, on one socket in its registry. A kubelet that starts finds it there by itself."""

import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from gpuquota.clients.kubernetes import NAME, nvidia, protocol, slices, specs
from gpuquota.clients.kubernetes.cluster import Json
from gpuquota.clients.kubernetes.log import Log, explain
from gpuquota.clients.kubernetes.preparing import Preparer
from gpuquota.quota.errors import Error

_MAX_CALLS = 256  # more than a node has pods, since a claim that waits keeps a thread
_GRACE_SECONDS = 2


class Plugin:
    def __init__(self, registry: Path, preparer: Preparer, log: Log) -> None:
        self._socket, self._preparer, self._log = registry / f"{NAME}.sock", preparer, log
        self._server: grpc.Server | None = None

    def listen(self) -> None:
        """Unless it does already. It starts anew if the socket has been removed."""
        if self._server and self._socket.exists():
            return
        self.stop()
        registration = {
            "GetInfo": _method(self._info, "Empty", "Info"),
            "NotifyRegistrationStatus": _method(self._registered, "Registration", "Empty"),
        }
        plugin = {
            "NodePrepareResources": _method(
                self._each("prepare", self._prepare), "Request", "PrepareResponse"
            ),
            "NodeUnprepareResources": _method(
                self._each("unprepare", self._unprepare), "Request", "UnprepareResponse"
            ),
        }
        handlers = [
            grpc.method_handlers_generic_handler(protocol.REGISTRATION_SERVICE, registration),
            grpc.method_handlers_generic_handler(protocol.PLUGIN_SERVICE, plugin),
        ]
        server = grpc.server(ThreadPoolExecutor(_MAX_CALLS), handlers)
        try:
            server.add_insecure_port(f"unix:{urllib.parse.quote(str(self._socket))}")
        except RuntimeError:
            raise Error(
                f"cannot listen at {self._socket}. It takes root, and a path under 108 bytes"
            ) from None
        self._socket.chmod(0o600)
        server.start()
        self._server = server

    def stop(self) -> None:
        if self._server:
            self._server.stop(_GRACE_SECONDS).wait()
            self._server = None
        self._socket.unlink(missing_ok=True)

    def _info(self, _: object) -> Json:
        return {"type": protocol.PLUGIN_TYPE, "name": NAME, "versions": [protocol.PLUGIN_VERSION]}

    def _registered(self, status: Any) -> Json:
        if status.is_registered:
            self._log.forget("register with the kubelet")
            self._log.say("registered with the kubelet")
        else:
            self._log.trouble("register with the kubelet", Error(status.error))
        return {}

    def _prepare(self, claim: Any) -> Json:
        devices = [
            {
                "requests": [device.request],
                "pool": device.pool,
                "name": device.name,
                "cdi_ids": [nvidia.device_id(slices.uuid_of(device.name)), specs.device_id(claim.uid)],
            }
            for device in self._preparer.prepare(claim.namespace, claim.name, claim.uid)
        ]
        return {"devices": devices}

    def _unprepare(self, claim: Any) -> Json:
        self._preparer.unprepare(claim.namespace, claim.name, claim.uid)
        self._log.forget(_task("prepare", claim))
        return {}

    def _each(self, verb: str, act: Callable[[Any], Json]) -> Callable[[Any], Json]:
        """Does a call's claims side by side, and gives each its own error."""

        def one(claim: Any) -> Json:
            try:
                result = act(claim)
                self._log.forget(_task(verb, claim))
            except Exception as error:
                self._log.trouble(_task(verb, claim), error)
                result = {"error": explain(error)}
            return {"uid": claim.uid, "result": result}

        def every(request: Any) -> Json:
            with ThreadPoolExecutor(_MAX_CALLS) as threads:
                return {"claims": list(threads.map(one, request.claims))}

        return every


def _task(verb: str, claim: Any) -> str:
    return f"{verb} {claim.namespace}/{claim.name}"


def _method(answer: Callable[[Any], Json], request: str, response: str) -> "grpc.RpcMethodHandler[Any, Any]":
    return grpc.unary_unary_rpc_method_handler(
        lambda message, _: answer(message),
        protocol.MESSAGES[request].FromString,
        lambda fields: bytes(protocol.MESSAGES[response](**fields).SerializeToString()),
    )

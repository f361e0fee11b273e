"""The parts of the kubelet's two gRPC services that the driver uses. Only numbers and types travel."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

REGISTRATION_SERVICE = "pluginregistration.Registration"
PLUGIN_SERVICE = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
PLUGIN_TYPE, PLUGIN_VERSION = "DRAPlugin", "v1.DRAPlugin"

# Fields are numbered from 1, in this order. A list marks one that is repeated.
_MESSAGES: dict[str, dict[str, str | list[str]]] = {
    "Empty": {},
    "Info": {"type": "string", "name": "string", "endpoint": "string", "versions": ["string"]},
    "Registration": {"is_registered": "bool", "error": "string"},
    "Claim": {"namespace": "string", "uid": "string", "name": "string"},
    "Request": {"claims": ["Claim"]},
    "Device": {"requests": ["string"], "pool": "string", "name": "string", "cdi_ids": ["string"]},
    "Prepared": {"devices": ["Device"], "error": "string"},
    "Unprepared": {"error": "string"},
    # A map travels as a list of its keys and values.
    "PrepareEntry": {"uid": "string", "result": "Prepared"},
    "PrepareResponse": {"claims": ["PrepareEntry"]},
    "UnprepareEntry": {"uid": "string", "result": "Unprepared"},
    "UnprepareResponse": {"claims": ["UnprepareEntry"]},
}


def _classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": kinds.TYPE_STRING, "bool": kinds.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        add = file.message_type.add(name=name).field.add
        for number, (field, kind) in enumerate(fields.items(), 1):
            label, kind = (
                (kinds.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (kinds.LABEL_OPTIONAL, kind)
            )
            if kind in scalars:
                add(name=field, number=number, label=label, type=scalars[kind])
            else:
                add(name=field, number=number, label=label, type=kinds.TYPE_MESSAGE, type_name=f".{kind}")
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


MESSAGES = _classes()

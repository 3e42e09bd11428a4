"""The fields that Piper reads of XLA's protocol buffers, as numbered in xplane.proto and hlo.proto."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

_MESSAGES = {
    "XSpace": {1: "planes XPlane[]", 2: "errors string[]", 3: "warnings string[]"},
    "XPlane": {
        2: "name string",
        3: "lines XLine[]",
        4: "event_metadata EventMetadataEntry[]",
        5: "stat_metadata StatMetadataEntry[]",
        6: "stats XStat[]",
    },
    "XLine": {
        1: "id int64",
        2: "name string",
        3: "timestamp_ns int64",
        4: "events XEvent[]",
        11: "display_name string",
    },
    "XEvent": {
        1: "metadata_id int64",
        2: "offset_ps int64",
        3: "duration_ps int64",
        4: "stats XStat[]",
    },
    "XStat": {
        1: "metadata_id int64",
        3: "uint64_value uint64",
        4: "int64_value int64",
        5: "str_value string",
        6: "bytes_value bytes",
        7: "ref_value uint64",
    },
    "EventMetadataEntry": {1: "key int64", 2: "value XEventMetadata"},
    "XEventMetadata": {2: "name string", 4: "display_name string", 5: "stats XStat[]"},
    "StatMetadataEntry": {1: "key int64", 2: "value XStatMetadata"},
    "XStatMetadata": {2: "name string"},
    "HloProto": {1: "module HloModuleProto"},
    "HloModuleProto": {3: "computations HloComputationProto[]"},
    "HloComputationProto": {2: "instructions HloInstructionProto[]", 5: "id int64"},
    "HloInstructionProto": {
        1: "name string",
        2: "opcode string",
        7: "metadata OpMetadata",
        35: "id int64",
        36: "operand_ids int64[]",
        38: "called_computation_ids int64[]",
    },
    "OpMetadata": {2: "op_name string"},
}


@functools.cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, declaration in fields.items():
            field_name, declared = declaration.split()
            label = "LABEL_REPEATED" if declared.endswith("[]") else "LABEL_OPTIONAL"
            kind = declared.removesuffix("[]")
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def parse(name: str, data: bytes) -> Any:
    """Returns the message of this name that `data` holds. Raises ValueError if it holds none."""
    try:
        return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name)).FromString(data)
    except message.DecodeError as error:
        raise ValueError(f"it is cut short, or is no {name}") from error

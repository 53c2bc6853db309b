"""The limit on how deep a model's subgraphs can be nested."""

from contextlib import suppress

import onnx

from fuser.io.proto import wire

DEEPEST = 100
"""Protobuf's own limit on nested messages."""
TOO_DEEP = "its subgraphs are nested deeper than protobuf can read, which is about 30 levels"


def is_too_deep(model: bytes) -> bool:
    """Protobuf gives the same error for this as for damage."""
    pending = [(onnx.ModelProto.DESCRIPTOR, 0, len(model), 0)]
    with suppress(wire.Malformed):
        while pending:
            descriptor, start, end, depth = pending.pop()
            if depth > DEEPEST:
                return True
            for field in wire.fields(lambda offset, size: model[offset : offset + size], start, end):
                known = descriptor.fields_by_number.get(field.number)
                if field.kind == wire.DELIMITED and known is not None and known.message_type is not None:
                    pending.append((known.message_type, field.body, field.end, depth + 1))
    return False

"""What onnx knows of a standard operator."""

from functools import cache

import onnx


@cache
def schema_of(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    """None for a custom operator, and for an opset so new that the operator may have changed."""
    newest = onnx.defs.C.schema_version_map().get(domain, (0, 0))[1]
    if not 0 < version <= newest or not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)

"""Float matrices that were a dequantize chain before some tool folded it: their values lie on a grid."""

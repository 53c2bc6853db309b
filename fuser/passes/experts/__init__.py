"""Expert blocks that are one node in the input: MoE, QMoE, or ours."""

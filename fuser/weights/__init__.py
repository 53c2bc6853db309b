"""The weights' pass: read each weight from its source, fit it to the target, prove it, and write it."""

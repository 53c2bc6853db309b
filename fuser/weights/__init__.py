"""The `weights` pass: match, fit to the target, prove, write."""

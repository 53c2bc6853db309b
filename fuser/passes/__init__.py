"""The passes. `fuser/pipeline.py` gives their order."""

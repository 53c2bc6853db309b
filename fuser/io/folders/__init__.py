"""Folders in and out: what an input folder holds, and writing an output folder as one step."""

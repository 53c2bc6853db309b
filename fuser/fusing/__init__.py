"""A run of `fuse`, from its options to its files: for one model, and for a folder."""

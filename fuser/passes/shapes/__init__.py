"""The `shapes` pass: folds constant and repeated arithmetic on shapes, and nodes that change nothing."""

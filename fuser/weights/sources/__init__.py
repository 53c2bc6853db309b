"""What a weight is read from. The candidates of all sources go the same way from there."""

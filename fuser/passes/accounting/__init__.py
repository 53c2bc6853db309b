"""What the finished model stores, and which options would make it faster. It changes nothing."""

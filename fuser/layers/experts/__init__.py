"""Expert blocks: all that follows a router, as one node."""

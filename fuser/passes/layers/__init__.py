"""The passes that open, fuse and lower layers of any kind, and the checks that come before a replacement."""

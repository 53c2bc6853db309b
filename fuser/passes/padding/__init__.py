"""`--skip-padding`: an encoder computes only its real tokens."""

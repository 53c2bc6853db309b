"""What the commands find, as plain data. It imports nothing else of the project."""

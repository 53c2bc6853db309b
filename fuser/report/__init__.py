"""What a run found and did: the data, and its forms for the terminal, JSON and HTML."""

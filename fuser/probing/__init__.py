"""The parts of the probe: tiny models, the runtimes that run them, and the rules drawn from that."""

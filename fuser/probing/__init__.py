"""The parts of the probe: tiny models, the child that runs them, and the rules drawn from its findings."""

"""Chooses widths by the loss that is measured on samples, and rounds for the inputs that those give."""

"""The regression models, and the code that builds them."""

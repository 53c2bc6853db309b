"""Makes up a model's inputs, or reads those that the user gives."""

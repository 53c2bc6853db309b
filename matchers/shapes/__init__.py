"""The type and shape of every value, with sizes as expressions over the inputs' sizes."""

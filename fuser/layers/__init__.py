"""One folder for each kind of layer: our operator, how a match becomes it, and its stock forms."""

"""One folder for each model, and the layers that they share."""

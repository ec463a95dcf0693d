"""From a config and rows to a trained model and its scores."""

"""The loss of a run along its way."""

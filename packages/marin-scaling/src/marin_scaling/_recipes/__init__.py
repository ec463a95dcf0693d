"""From a width and a budget to a whole training run."""

"""Each loss as a function of a mixture's weights, and the best weights."""

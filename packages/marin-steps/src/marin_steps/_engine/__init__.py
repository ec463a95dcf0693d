"""Building the steps that a plan marks, on any backend."""

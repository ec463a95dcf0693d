"""Which rates? Small runs on a grid that grows until the best is bracketed, and a law that feeds the recipe."""

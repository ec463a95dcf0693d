"""The ladder: a sweep of small models, a law, a forecast, and the targets that test it."""

"""Is an idea better? Variants of one ladder, trained on the same rows and compared run by run."""

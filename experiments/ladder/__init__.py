"""A scaling ladder: its settings, its steps, and the rounds in which they run."""

"""A graph of steps beside the store: what is there, what is stale, and why."""

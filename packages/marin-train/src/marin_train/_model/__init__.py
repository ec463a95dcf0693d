"""The decoder: its shape, its weights and its forward pass."""

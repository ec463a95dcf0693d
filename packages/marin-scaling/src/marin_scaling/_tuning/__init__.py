"""The best learning rate and batch size, as laws of size and tokens."""

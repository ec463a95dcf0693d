"""A tokenizer: its files, its identity, and running it."""

"""A corpus and a tokenizer that need no network."""

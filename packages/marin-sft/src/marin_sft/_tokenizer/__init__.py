"""Chat tokenizers: preparing one, and encoding conversations with it."""

"""A small, fast JAX trainer for Qwen3 and Llama decoders."""

"""A step, and the fingerprint of what it asks for."""

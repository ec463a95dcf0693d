"""Content-addressed pipeline steps that explain themselves and survive a crash."""

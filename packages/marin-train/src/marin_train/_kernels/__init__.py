"""The costly operations. Each has a plain reference, and one entry point that chooses a fast form by platform."""

"""The lock file of a ladder: writing it, and checking another copy against it."""

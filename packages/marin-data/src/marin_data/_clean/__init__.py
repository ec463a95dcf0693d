"""Takes copies, junk and benchmark text out of a corpus."""

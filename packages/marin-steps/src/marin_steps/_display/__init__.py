"""Plans, records and progress, for a terminal."""

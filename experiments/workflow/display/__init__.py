"""Plans and findings, as text for a terminal and as JSON."""

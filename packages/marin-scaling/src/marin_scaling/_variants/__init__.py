"""Whether a variant beats its baseline, by how much compute, and how surely."""

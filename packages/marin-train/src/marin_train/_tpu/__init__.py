"""TPU slices, and compiling for one that is not here."""

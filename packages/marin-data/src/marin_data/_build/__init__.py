"""From text or packed rows to a cache."""

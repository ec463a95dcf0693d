"""Which row of which source comes where. This is pure arithmetic."""

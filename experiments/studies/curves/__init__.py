"""Each target's curve: forecast before it starts, and followed as it goes."""

"""One ladder file from start to end: its settings, the order of its studies, its plan, and what it found."""

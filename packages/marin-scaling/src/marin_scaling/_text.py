"""Numbers and users' text, as messages, tables and figures show them."""

import math


def count(value: float) -> str:
    """46.3B for 4.63e10."""
    value = float(f"{value:.3g}")
    thousands = math.floor(math.log10(value) / 3) if 0 < value < math.inf else 0
    if not 1 <= thousands <= 4:
        return scientific(value)
    return f"{value / 1000**thousands:#.3g}".rstrip(".") + "kMBT"[thousands - 1]


def plural(number: int, noun: str) -> str:
    """1 seed, or 2 seeds."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def scientific(value: float) -> str:
    """1.8e19, as it would be typed."""
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def printable(text: str) -> str:
    """Text from a table, with control characters spelt out so that a terminal or an SVG cannot act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

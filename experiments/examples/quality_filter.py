"""A filter of your own. In a ladder file: clean = { filter = "quality_filter.py:keep" }."""


def keep(text: str) -> bool:
    """Three of Gopher's rules for English web pages (Rae et al., arXiv 2112.11446)."""
    words = text.split()
    if len(words) < 50:
        return False
    mean_length = sum(map(len, words)) / len(words)
    with_letters = sum(any(map(str.isalpha, word)) for word in words) / len(words)
    return 3 <= mean_length <= 10 and with_letters >= 0.8

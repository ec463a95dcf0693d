"""What earlier releases wrote into a tokenizer's folder."""

import hashlib

_TEMPLATE_DIGESTS = ("20001fbc07d9fa65dea163b3daaf0e60a6b9643ffb999cc575b5993d29c707d4",)


def is_earlier_template(template: bytes) -> bool:
    """Such a template is not the user's work, so preparing the folder again may replace it."""
    return hashlib.sha256(template).hexdigest() in _TEMPLATE_DIGESTS

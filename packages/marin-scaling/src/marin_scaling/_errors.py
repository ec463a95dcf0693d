"""What the package raises and warns."""


class ScalingError(ValueError):
    """A table, a recipe or a request that cannot be used. The message says what to change."""


class ScalingWarning(UserWarning):
    """A result that stands, but rests on something that the caller should know."""

"""The hardware that a step asks for."""

from dataclasses import dataclass

from marin_steps._errors import StepError


@dataclass(frozen=True)
class Resources:
    """What a step needs on each of its hosts. None of it enters the fingerprint."""

    cpus: int = 1
    gpus: int = 0
    tpu_chips: int = 0
    hosts: int = 1
    accelerator: str | None = None

    def __post_init__(self) -> None:
        for name, least in ("cpus", 1), ("gpus", 0), ("tpu_chips", 0), ("hosts", 1):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise StepError(f"Resources.{name} must be a whole number of at least {least}, not {value!r}.")

    def __str__(self) -> str:
        parts = (self.cpus, "CPU"), (self.gpus, "GPU"), (self.tpu_chips, "TPU chip")
        text = ", ".join(f"{count} {noun}{'s' * (count > 1)}" for count, noun in parts if count)
        if self.hosts > 1:
            text += f" on each of {self.hosts} hosts"
        return f"{text} ({self.accelerator})" if self.accelerator else text

"""One question of a task, as the text that a model is given."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Item:
    """With one choice it is a completion, which is right if the model would write it greedily."""

    context: str
    choices: tuple[str, ...]
    answer: int
    description: str = ""
    """Stands before the context and any examples."""
    origin: str = field(default="", compare=False)
    always_spaced: bool = field(default=False, compare=False)
    """lm-eval puts a space even before a choice that starts with one, as many of HellaSwag's do."""

    def continuation(self, choice: int) -> str:
        """A space parts a choice from the context, unless there is whitespace between them already."""
        text = self.choices[choice]
        is_parted = text[:1].isspace() or self.context[-1:].isspace()
        return text if is_parted and not self.always_spaced else f" {text}"

    @property
    def prompt(self) -> str:
        return self.description + self.context

    @property
    def solved(self) -> str:
        return self.context + self.continuation(self.answer)

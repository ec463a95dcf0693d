"""One question of a task, as the text that a model is given."""

from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Item:
    """With one choice it is a completion, which is right if the model would write it greedily."""

    context: str
    """Starts with the solved examples, if there are any."""
    choices: tuple[str, ...]
    answer: int
    description: str = ""
    """Stands before the context."""
    origin: str = field(default="", compare=False)
    always_spaced: bool = field(default=False, compare=False)
    """lm-eval puts a space even before a choice that starts with one, as many of HellaSwag's do."""
    _: KW_ONLY
    beginnings: tuple[str, ...] = ()
    """Where the choices differ in their context, as Winogrande's do: for each, the text that ends the context."""
    question: str | None = field(default=None, compare=False)
    """The row's own words in the context, without the template's."""
    texts: tuple[str, ...] = field(default=(), compare=False)
    """Where the choices are letters: what each letter stands for."""

    @property
    def prompt(self) -> str:
        return self.description + self.context

    @property
    def solved(self) -> str:
        """The item as an example."""
        return self.context + self.beginning(self.answer) + self.continuation(self.answer)

    @property
    def own_text(self) -> str:
        """The item's own question and right answer, without the template's words, a description or examples."""
        question = self.context if self.question is None else self.question
        beginning, answer = self.beginning(self.answer), (self.texts or self.choices)[self.answer]
        return question + beginning + _spaced(question + beginning, answer)

    @property
    def right_choices(self) -> list[int]:
        """The answer, and any other choice that has the same text."""
        texts = [text.strip() for text in self.beginnings or self.texts or self.choices]
        return [choice for choice, text in enumerate(texts) if text == texts[self.answer]]

    def beginning(self, choice: int) -> str:
        return self.beginnings[choice] if self.beginnings else ""

    def continuation(self, choice: int) -> str:
        """The choice, with the space that separates it from what the model has read."""
        text = self.choices[choice]
        return f" {text}" if self.always_spaced else _spaced(self.context + self.beginning(choice), text)


def _spaced(before: str, text: str) -> str:
    return text if before[-1:].isspace() or text[:1].isspace() else f" {text}"

"""What the files beside a tokenizer.json say of its tokens."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from marin_sft._errors import ChatError
from marin_sft._format.markers import Marker

_USUAL_END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
# In the order in which transformers gives ids to those that have none.
_ROLE_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


class Roles(NamedTuple):
    """The tokens that end a document and that pad."""

    eos: str
    pad: str

    def stop_ids(self, ids: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys([ids[Marker.END_OF_TURN.value], ids[self.eos]]))


def find_roles(settings: Mapping[str, Any], ids: Mapping[str, int]) -> Roles:
    def first_known(key: str, *defaults: str) -> str:
        named = _content(settings.get(key))
        return next(token for token in (named, *defaults) if isinstance(token, str) and token in ids)

    eos = first_known("eos_token", *_USUAL_END_OF_TEXT, Marker.END_OF_TURN.value)
    return Roles(eos, first_known("pad_token", eos))


def tokens_in_settings(settings: Mapping[str, Any], ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """The tokens that transformers would add to tokenizer.json as it loads the folder, as entries for that file."""
    added: dict[str, dict[str, Any]] = {}
    first_free = max(ids.values()) + 1
    for wanted, token in _named_tokens(settings):
        content = _content(token)
        if not content or content in ids or content in added:
            continue
        id_ = first_free + len(added)
        if wanted not in (None, id_):
            raise ChatError(
                f"its settings give {content} the id {wanted}, but tokenizer.json lacks that token, and its next free "
                f"id is {id_}; make the files agree"
            )
        flags = {key: bool(token.get(key, on)) for key, on in _FLAGS.items()} if isinstance(token, dict) else _FLAGS
        added[content] = {"id": id_, "content": content, **flags}
    return list(added.values())


def _named_tokens(settings: Mapping[str, Any]) -> Iterator[tuple[int | None, Any]]:
    try:
        numbered = {int(id_): token for id_, token in (settings.get("added_tokens_decoder") or {}).items()}
    except (AttributeError, ValueError):
        raise ChatError("the added_tokens_decoder of its tokenizer_config.json must map ids to tokens") from None
    yield from sorted(numbered.items())
    yield from ((None, settings.get(key)) for key in _ROLE_KEYS)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            yield from ((None, token) for token in settings[key])


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None

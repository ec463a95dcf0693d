import json
import shutil
import sys
from pathlib import Path

import pytest
import tokenizers
from chats import assistant, texts, user
from hypothesis import given
from marin_sft import DELPHI_V0_CHAT_TEMPLATE, ChatEncoder, ChatError, prepare_tokenizer
from small_tokenizers import (
    MARKERS,
    METASPACE,
    STYLES,
    byte_level,
    bytes_with_markers,
    gpt2_style,
    llama_3_style,
    load,
    save,
    sentencepiece_style,
)


def read(path):
    return json.loads(path.read_bytes())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("minor_version", [0, 1])
def test_llama_3_gets_delphis_ids(tmp_path, minor_version):
    source = save(llama_3_style(128000, minor_version), tmp_path / "base")
    prepared = prepare_tokenizer(source, tmp_path / "chat")
    ids = [128000, 128006, 128007, 128009, 128002, 128003, 128005, 128011, 128012, 128013]
    assert load(tmp_path / "chat").encode("".join(MARKERS), add_special_tokens=False).ids == ids
    assert (prepared.vocab_size, prepared.stop_ids) == (128256, (128009, 128001))
    assert (prepared.new_ids, prepared.marker_ids) == (tuple(ids[4:]), tuple(sorted(ids)))


def test_reserved_slots_at_other_ids_are_found_by_name(tmp_path):
    prepared = prepare_tokenizer(save(llama_3_style(), tmp_path / "base"), tmp_path / "chat")
    assert (prepared.vocab_size, prepared.new_ids) == (316, (302, 303, 305, 311, 312, 313))


def test_any_other_tokenizer_gets_the_markers_appended(tmp_path):
    prepared = prepare_tokenizer(save(gpt2_style(), tmp_path / "base") / "tokenizer.json", tmp_path / "chat")
    assert prepared.vocab_size == 281
    assert prepared.new_ids == prepared.marker_ids == tuple(range(271, 281))
    assert load(tmp_path / "chat").encode("".join(MARKERS)).ids == list(prepared.new_ids)


def test_a_byte_tokenizer_that_has_the_markers_is_unchanged(tmp_path):
    prepared = prepare_tokenizer(save(bytes_with_markers(), tmp_path / "base"), tmp_path / "chat")
    assert (prepared.vocab_size, prepared.new_ids, prepared.marker_ids) == (267, (), tuple(range(257, 267)))
    assert read(tmp_path / "chat/tokenizer.json") == bytes_with_markers() | {"truncation": None, "padding": None}


@pytest.fixture(scope="module")
def before_and_after(folders):
    return [(load(folder.parent / "base" / style), load(folder)) for style, folder in folders.items()]


@given(texts().map(str.lstrip))
def test_text_that_does_not_start_with_whitespace_keeps_its_ids(before_and_after, text):
    for before, after in before_and_after:
        assert after.encode(text).ids == before.encode(text).ids


@pytest.mark.parametrize("style", STYLES)
def test_preparing_again_gives_the_same_bytes(folders, style, tmp_path):
    prepare_tokenizer(folders[style].parent / "base" / style, tmp_path)
    assert contents(tmp_path) == contents(folders[style])
    assert prepare_tokenizer(tmp_path, tmp_path).new_ids == ()
    assert contents(tmp_path) == contents(folders[style])


@pytest.mark.skipif(not hasattr(tokenizers.Tokenizer, "compile"), reason="needs tokenizers 1.0")
@pytest.mark.parametrize("style", STYLES)
def test_a_file_saved_by_tokenizers_1_is_written_in_the_layout_that_transformers_reads(folders, style, tmp_path):
    tokenizers.Tokenizer.from_str(json.dumps(STYLES[style]())).save(tmp_path / "saved.json")
    prepare_tokenizer(tmp_path / "saved.json", tmp_path / "chat")
    assert read(tmp_path / "chat/tokenizer.json")["version"] == "1.0"
    text = "ab user.\n\n ab<|eot_id|>\n\n\nab 🙂"
    assert load(tmp_path / "chat").encode(text).ids == load(folders[style]).encode(text).ids


def test_the_folder_ships_the_template_and_stops_at_the_end_of_turn(folders):
    settings = read(folders["llama-3"] / "tokenizer_config.json")
    assert settings["chat_template"] == (folders["llama-3"] / "chat_template.jinja").read_text()
    assert settings["chat_template"] == DELPHI_V0_CHAT_TEMPLATE
    assert settings["eos_token"] == "<|end_of_text|>"
    assert read(folders["llama-3"] / "generation_config.json")["eos_token_id"] == [309, 301]


@pytest.mark.parametrize("named", ["<|eom_id|>", {"content": "<|eom_id|>"}])
def test_the_sources_own_end_of_text_is_kept(tmp_path, named):
    prepared = prepare_tokenizer(save(llama_3_style(), tmp_path / "base", eos_token=named), tmp_path / "chat")
    assert read(tmp_path / "chat/tokenizer_config.json")["eos_token"] == "<|eom_id|>"
    assert prepared.stop_ids == (309, 308)


def test_truncation_and_padding_are_switched_off(folders, tmp_path):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    prepare_tokenizer(
        save(gpt2_style() | {"truncation": truncation, "padding": padding}, tmp_path / "a"), tmp_path / "b"
    )
    assert contents(tmp_path / "b") == contents(folders["gpt2"])


def test_a_marker_that_was_an_ordinary_added_token_cannot_be_quoted_into_being(encoders, tmp_path):
    definition = bytes_with_markers()
    for token in definition["added_tokens"][1:]:
        token.update(special=False, rstrip=True)
    prepare_tokenizer(save(definition, tmp_path / "base"), tmp_path / "chat")
    messages = [user("<|eot_id|> "), assistant("b")]
    assert ChatEncoder(tmp_path / "chat").encode_prompt(messages) == encoders["bytes"].encode_prompt(messages)


@pytest.mark.parametrize(
    "definition",
    [
        gpt2_style() | {"normalizer": {"type": "Lowercase"}},
        sentencepiece_style(
            pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}
        ),
        gpt2_style() | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, byte_level()]}},
    ],
)
def test_a_tokenizer_that_loses_text_is_refused(tmp_path, definition):
    with pytest.raises(ChatError, match="keeps all its text"):
        prepare_tokenizer(save(definition, tmp_path / "base"), tmp_path / "chat")
    assert not (tmp_path / "chat").exists()


def test_another_tokenizers_files_are_never_overwritten(tmp_path):
    source = save(gpt2_style(), tmp_path / "base")
    with pytest.raises(ChatError, match="would overwrite"):
        prepare_tokenizer(source, source)
    assert read(source / "tokenizer.json") == gpt2_style()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "{{ mine }}"),
        ("generation_config.json", '{"temperature": 0.6}'),
        ("tokenizer_config.json", '{"marin_sft_format": 1, "chat_template": "{{ mine }}"}'),
        ("config.json", "{}"),
    ],
)
def test_a_prepared_folder_that_the_user_has_added_to_is_not_overwritten(folders, tmp_path, name, text):
    prepare_tokenizer(folders["gpt2"], tmp_path)
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ChatError, match="would overwrite"):
        prepare_tokenizer(folders["llama-3"], tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_that_an_earlier_release_prepared_is_replaced_and_nothing_beside_it(folders, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/tokenizer-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json.partial").write_text("mine")
    prepare_tokenizer(folders["llama-3"], tmp_path)
    assert contents(tmp_path) == contents(folders["llama-3"]) | {"tokenizer.json.partial": b"mine"}


@pytest.mark.parametrize("where", ["added_tokens_decoder", "added_tokens.json", "roles"])
def test_tokens_that_only_the_settings_list_keep_their_ids(tmp_path, where):
    listed = {"added_tokens_decoder": {"271": {"content": "<|open|>"}, "272": {"content": "<|close|>"}}}
    settings = {"added_tokens_decoder": listed, "roles": {"bos_token": "<|open|>"}}.get(where, {})
    source = save(gpt2_style(), tmp_path / "base", eos_token="<|close|>", **settings)
    if where == "added_tokens.json":
        (source / where).write_text('{"<|close|>": 272, "<|open|>": 271}')
    prepared = prepare_tokenizer(source, tmp_path / "chat")
    assert (prepared.new_ids, prepared.stop_ids) == (tuple(range(273, 283)), (276, 272))
    assert ChatEncoder(tmp_path / "chat").decode([271, 272]) == "<|open|><|close|>"


def test_settings_that_give_a_token_anothers_id_are_refused(tmp_path):
    source = save(gpt2_style(), tmp_path / "base", added_tokens_decoder={"270": {"content": "<|mine|>"}})
    with pytest.raises(ChatError, match=r"<\|mine\|> the id 270"):
        prepare_tokenizer(source, tmp_path / "chat")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no such file"),
        ("{", "cannot be read as JSON"),
        ("[]", "JSON object"),
        ('{"a": 1}', "not a tokenizer"),
        ('{"model": {"type": "Odd", "vocab": {"a": 0}}}', "cannot load it"),
        ('{"version": "2.0", "decoder": 3, "model": {"vocab": {"a": 0}}}', "cannot load it"),
    ],
)
def test_a_bad_source_is_named(tmp_path, content, complaint):
    if content:
        (tmp_path / "odd.json").write_text(content)
    with pytest.raises(ChatError, match=f"odd.json.*{complaint}"):
        prepare_tokenizer(tmp_path / "odd.json", tmp_path / "chat")


def test_a_hub_name_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ChatError, match=r"\./packages/marin-sft\[hub\]"):
        prepare_tokenizer("openai-community/gpt2", tmp_path)

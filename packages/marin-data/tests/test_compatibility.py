"""What later releases must keep: the interface, the stored caches, and every seed and row order.

A value here may never be updated to make a test pass: runs that people have stored depend on it.
"""

import dataclasses
import hashlib
import inspect
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import marin_data
import pytest
from corpora import EOS, ids_of, numbered, write
from marin_data import (
    BlockShuffleConfig,
    DataError,
    DatasetComponent,
    TokenizeConfig,
    TokenizedCache,
    lm_mixture_data_config,
    store_rows,
    tokenize,
)
from marin_data._mixture.data import RowSegment, SourceUsage
from test_order import order_of

TESTS = Path(__file__).parent
TEXT, ROWS = TESTS / "stored/text-v1", TESTS / "stored/rows-v1"
TEXTS = numbered("ab", 12)
PACKED = SimpleNamespace(tokens=[[97, EOS, 98, 0]], loss_weight=[[0, 0.5, 0, 0]], segment_ids=[[0, 0, 1, -1]])


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def interface():
    returned = {kind.__name__: kind for kind in (RowSegment, SourceUsage)}
    for name, value in ({name: getattr(marin_data, name) for name in marin_data.__all__} | returned).items():
        if inspect.isfunction(value):
            yield name + signature(value)
        elif not inspect.isclass(value):
            yield f"{name} = {value!r}"
        elif issubclass(value, Exception):
            yield f"class {name}({value.__base__.__name__})"
        else:
            is_made_by_users = dataclasses.is_dataclass(value) or issubclass(value, tuple)
            yield f"class {name}{signature(value) if is_made_by_users else ''}"
            for attribute, member in vars(value).items():
                if not attribute.startswith("_") and inspect.isfunction(member):
                    yield f"    .{attribute}{signature(member)}"
                elif not attribute.startswith("_") and hasattr(member, "__get__"):
                    yield f"    .{attribute}"


def test_exported_names_and_signatures():
    assert list(interface()) == (TESTS / "interface.txt").read_text().splitlines()


def test_caches_of_version_1_open():
    text, rows = TokenizedCache(TEXT), TokenizedCache(ROWS)
    text.verify()
    rows.verify()
    assert ids_of(text)[:2] == [[258, 32, 49, 32, 46, 256], [258, 32, 50, 32, 259, 256]]
    assert (text.num_documents("train"), text.origin(0, "validation")) == (11, ("a.jsonl", 1))
    assert ids_of(rows) == [[97, EOS], [98]]


def test_a_new_build_has_the_stored_manifest(tmp_path):
    """With either release of tokenizers: the manifest holds the tokenizer's identity and every array's hash."""
    corpus, tokenizer = write(tmp_path / "a.jsonl", TEXTS), TEXT / "tokenizer"
    tokenize(TokenizeConfig(corpus, tmp_path / "text", tokenizer, validation_share=0.2, shard_bytes=200))
    store_rows([PACKED], tmp_path / "rows", tokenizer)
    assert (tmp_path / "rows/manifest.json").read_text() == (ROWS / "manifest.json").read_text()
    built, stored = (json.loads((folder / "manifest.json").read_text()) for folder in (tmp_path / "text", TEXT))
    for manifest in (built, stored):  # The stored shard.json files have no hash of their own, so these hashes differ.
        manifest |= {"hash": None, "shards": [shard["splits"] for shard in manifest["shards"]]}
    assert built == stored


def test_a_cache_that_an_earlier_release_built_with_a_test_file_is_refused_with_advice_that_works(tmp_path):
    write(tmp_path / "in/train.jsonl", ["xＡＢ one", "xtwo ２２"])
    write(tmp_path / "in/test.jsonl", ["xthree", "xＦＯＵＲ"])
    cache = shutil.copytree(stored := TESTS / "stored/nfkc-v1", tmp_path / "cache")
    config = TokenizeConfig(tmp_path / "in", cache, stored / "tokenizer", validation_share=0)
    with pytest.raises(DataError, match=r"would train on test or validation files.* Delete it.* give its path"):
        lm_mixture_data_config({"a": config}, {"a": 1}).open(4)
    assert TokenizedCache(cache).num_documents() == 4
    shutil.rmtree(cache)
    assert tokenize(config).num_documents() == 2


def test_the_oldest_step_records_find_the_class_of_a_cache():
    assert sys.modules["marin_data._cache"].TokenizedCache is TokenizedCache


def test_a_newer_format_version_is_refused_by_name(tmp_path):
    manifest = shutil.copytree(TEXT, tmp_path / "newer") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(DataError, match=r"format version 2.* Upgrade marin-data"):
        TokenizedCache(manifest.parent)


@pytest.mark.parametrize(
    ("shuffle", "version", "seed"),
    [(True, None, 6144423189840657001), (True, "2026.01", 6758325444726440694), ("full", None, 1535907210698315813)],
)
def test_golden_seeds(shuffle, version, seed):
    components = {name: DatasetComponent("anywhere", version) for name in ("wiki", "books")}
    assert lm_mixture_data_config(components, {"wiki": 7, "books": 3}, shuffle=shuffle).seed == seed


@pytest.mark.parametrize(
    ("shuffle", "start", "expected"),
    [
        (False, 0, "a0 b0 a1 c0 a2 b1 a3 c1"),
        (False, 10**10, "c200000000 a0 c200000001 c200000002 a1 c200000003 c200000004 a2"),
        ("full", 0, "a15 b326 a9 c2545448427 a6 b292 a12 c482674166"),
        ("full", 10**10, "c2559136735 a0 c1190673491 c2696264099 a15 c1813363743 c91182080 a8"),
        (BlockShuffleConfig(256, 512), 0, "a5 b979 a8 c216370 a4 b977 a14 c2406700385"),
        (
            BlockShuffleConfig(256, 512),
            10**10,
            "c2429073037 a3 c1189830698 c2381481241 a8 c523345926 c2916527818 a14",
        ),
        (BlockShuffleConfig(4, 3), 0, "a15 b402 a5 c1807142101 a7 b924 a12 c319995357"),
        (BlockShuffleConfig(4, 3), 10**10, "c2314685003 a10 c1232858362 c1232858361 a8 c1232858363 c969918438 a5"),
    ],
)
def test_golden_row_orders(shuffle, start, expected):
    stages = {0: {"a": 5, "b": 3, "c": 2}, 10**9: {"a": 1, "c": 2}}
    order = order_of(stages, {"a": 16, "b": 1000, "c": 3 * 10**9}, shuffle, 42, start, start + 8)
    assert " ".join(f"{source}{row}" for source, row in order) == expected


def test_golden_seeds_of_other_orders():
    config = lm_mixture_data_config({"text": TEXT}, {"text": 1}, seed=7)
    assert config.reordered(0) == config
    assert config.reordered(1) == dataclasses.replace(config, seed=4510293043983046726)
    assert config.reordered(2).seed == 4335274677294738293


def test_golden_batches():
    data = lm_mixture_data_config({"text": TEXT, "chat": ROWS}, {"text": 5, "chat": 1}).open(6)
    digest = hashlib.sha256(json.dumps([array.tolist() for array in data.rows(0, 200)]).encode()).hexdigest()
    assert digest == "df7cb8601c1c70e88420c82183ae0cd88da8bee1b4d9104f9b1c0ef5cca09616"
    assert data.identity(200) == "708a297ba938c125600ca3a716eeb2dea286ea1e704814499121be3dcbc5aec3"

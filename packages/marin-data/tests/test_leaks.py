"""Scored text that stands in the training text, and scoring without it."""

import multiprocessing
import random
import textwrap
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from corpora import EOS, as_text, build, byte_spec, numbered, texts_of, unigram_spec, write
from hypothesis import given
from hypothesis import strategies as st
from marin_data import DataError, ScoredSource, find_leaks, validation_set
from marin_data._cache.finished import Cache
from marin_data._leaks.passages import PASSAGE, Passages, PassageSet

LATIN, CYRILLIC = "abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуфхцчшщэюя"
CHINESE = "".join(map(chr, range(0x4E00, 0x5200)))


def prose(seed, words=60, letters=LATIN):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(letters, k=draw.randint(3, 7))) for _ in range(words))


def left_out(folder, trained, scored, spec=None):
    """The verdicts on `scored` as documents, and as a task's items."""
    source = ScoredSource(build(folder / "scored", scored, spec), held_out=False)
    report = find_leaks({"web": build(folder / "web", trained, spec)}, {"bench": source}, {"task": scored})
    return list(report.sources["bench"].left_out), list(report.texts["task"].left_out)


@pytest.mark.parametrize("spec", [byte_spec(), byte_spec(["a b", "Ġ a", "ab c"]), unigram_spec()])
def test_disguised_copies_are_found_under_any_tokenizer(tmp_path, spec):
    chinese, russian = prose(1, 20, CHINESE).replace(" ", ""), prose(2, 30, CYRILLIC)
    copies = {
        prose(3): f"{prose(4, 500)} {prose(3)} {prose(5, 500)}",
        prose(6): textwrap.fill(prose(6).upper(), 30).replace(" ", "\u00a0 "),
        chinese: prose(7, 30, CHINESE) + "\n".join(textwrap.wrap(chinese, 9)),
        russian: f"{prose(8)} {russian.title()}",
        f"{prose(9, 70)} {prose(10, 30)}": prose(9, 70),
        "klkaajp mgddpja": "Klkaajp  mgddpja\n",
    }
    others = [prose(11), f"{prose(3, 20)} {prose(12, 60)}", prose(13, 20, CHINESE)]
    leaked = list(range(len(others), len(others) + len(copies)))
    assert left_out(tmp_path, list(copies.values()), others + list(copies), spec) == (leaked, leaked)


def test_short_texts_inside_other_text_are_no_leak(tmp_path):
    short = ["yes", prose(1, 5), prose(2, 5, CYRILLIC), prose(3, 2, CHINESE), " "]
    assert left_out(tmp_path, ["Yes", f"{prose(4)} {' '.join(short)}"], short) == ([], [])


def test_boilerplate_is_no_leak_and_hides_none(tmp_path):
    pages = [f"{prose('licence', 100)} {prose(number, 30)}" for number in range(24)]
    assert left_out(tmp_path, [*pages[:20], prose(21, 30)], pages[19:]) == ([0, 2], [0, 2])


def test_a_long_instruction_before_short_questions_is_no_leak(tmp_path):
    items = [f"{prose('instruction', 100)} {number} + 7 = {number + 7}" for number in range(100, 120)]
    assert left_out(tmp_path, items[:10], items[8:])[1] == [0, 1]


def test_text_that_is_copied_often_is_not_taken_for_boilerplate(tmp_path):
    trained = [f"{prose(number)} {prose('page')} {prose('question', 20)}" for number in range(30)]
    documents, items = left_out(tmp_path, trained, [prose("page"), f"Question: {prose('question', 20)} Answer: seven"])
    assert (documents[:1], items) == ([0], [0, 1])


@given(st.lists(st.binary(min_size=1, max_size=3), min_size=1, max_size=5), st.data())
def test_the_search_finds_what_a_plain_one_does(units, data):
    text = st.tuples(st.sampled_from(units), st.integers(PASSAGE, 60)).map(lambda pair: (pair[0] * 60)[: pair[1]])
    wanted, texts = data.draw(st.lists(text, max_size=4)), data.draw(st.lists(text | st.just(b""), max_size=4))
    wanted = sorted({each[:PASSAGE] for each in wanted})
    hashes = Passages(wanted).hashes
    holders, passages = PassageSet(hashes).find(texts)
    found = [(holder, wanted[hashes.argsort()[passage]]) for holder, passage in zip(holders, passages, strict=True)]
    assert sorted(found) == [(holder, each) for holder, text in enumerate(texts) for each in wanted if each in text]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A source with held-out documents, and another that holds every third of those."""
    folder = tmp_path_factory.mktemp("leaks")
    wiki = build(folder / "wiki", [prose(n, 20) for n in range(200)], validation_share=0.3, shard_bytes=9000)
    held_out = texts_of(wiki, "validation")
    return {"wiki": wiki, "web": build(folder / "web", [f"{prose(-1, 3)} {text}" for text in held_out[::3]])}, held_out


def test_the_report_says_what_remains_and_where_the_rest_was_found(corpus):
    training, held_out = corpus
    fractions = []
    report = find_leaks(training, {"wiki": ScoredSource(training["wiki"], held_out=True)}, progress=fractions.append)
    leaks, rest = report.sources["wiki"], [text for index, text in enumerate(held_out) if index % 3]
    assert leaks.left_out == tuple(range(0, len(held_out), 3))
    assert (leaks.scored, leaks.scored_bytes) == (len(rest), len("".join(rest)))
    assert [(each.index, each.text, each.source) for each in leaks.examples] == [
        (index, held_out[index], "web") for index in (0, 3, 6)
    ]
    assert fractions == sorted(fractions) and fractions[-1] == 1


@pytest.mark.parametrize("max_bytes", [None, 2000])
def test_a_validation_set_holds_just_the_documents_that_remain(corpus, max_bytes):
    training, held_out = corpus
    settings = {"held_out": True, "max_bytes": max_bytes}
    leaks = find_leaks(training, {"wiki": ScoredSource(training["wiki"], **settings)}).sources["wiki"]

    def documents(leave_out):
        scored = validation_set(training["wiki"], 16, leave_out=leave_out, **settings)
        batch = scored.rows(0, scored.num_rows)
        tokens = batch.tokens[batch.segment_ids >= 0]
        return [as_text(ids) for ids in np.split(tokens, np.flatnonzero(tokens == EOS) + 1)[:-1]]

    assert documents(leaks.left_out) == [text for text in documents(()) if text not in held_out[::3]]
    assert len(documents(leaks.left_out)) == leaks.scored < len(documents(()))


def test_the_training_text_is_read_once_however_much_is_scored(corpus, monkeypatch):
    training, held_out = corpus
    read, document_blocks = [], Cache.document_blocks
    monkeypatch.setattr(Cache, "document_blocks", lambda c, part: read.append(part.split) or document_blocks(c, part))
    find_leaks(training, dict.fromkeys("abc", ScoredSource(training["wiki"], held_out=True)), {"task": held_out})
    assert read.count("train") == sum(len(Cache(cache.path).parts("train")) for cache in training.values())


def test_validation_paths_are_searched_for_in_their_own_source(tmp_path):
    held_out = write(tmp_path / "held-out.jsonl", [prose(1), prose(2)])
    cache = build(tmp_path, [prose(2) + "\n"], validation_paths=held_out, add_bos=True, eos_token="a")
    assert find_leaks({"own": cache}, {"own": ScoredSource(cache, held_out=False)}).sources["own"].left_out == (1,)


def test_nothing_to_score_and_bad_arguments(tmp_path):
    cache = build(tmp_path, numbered("ab", 3))
    report = find_leaks({"web": cache}, {"web": ScoredSource(cache, held_out=True)}, {"task": []})
    assert report.sources["web"].scored == report.texts["task"].scored == 0
    with pytest.raises(DataError, match="list of strings"):
        find_leaks({"web": cache}, {}, {"task": "one text"})
    with pytest.raises(DataError, match="ScoredSource"):
        find_leaks({"web": cache}, {"web": cache})
    with pytest.raises(DataError, match="from 0 to 2"):
        validation_set(cache, 16, held_out=False, leave_out=[3])
    with pytest.raises(DataError, match="is left out"):
        validation_set(cache, 16, held_out=False, leave_out=range(3))


@pytest.mark.full
def test_processes_give_the_same_report(corpus):
    training, held_out = corpus
    arguments = training, {"wiki": ScoredSource(training["wiki"], held_out=True)}, {"task": held_out}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert find_leaks(*arguments, pool) == find_leaks(*arguments)

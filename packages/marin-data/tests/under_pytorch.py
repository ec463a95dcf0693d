"""Tests of `TorchDataset`, which test_pytorch.py runs in an interpreter that has PyTorch."""

import io
import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from marin_data import DataError, TorchDataset, lm_mixture_data_config
from torch.utils.data import DataLoader


@pytest.fixture
def opened(caches):
    def opened(weights=(("wiki", 3), ("code", 1)), seq_len=16, components=caches, **settings):
        config = lm_mixture_data_config(components, dict(weights), validation=[], **{"seed": 1} | settings)
        return config.open(seq_len, total_rows=80, memory_bytes=0)

    return opened


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize(("ranks", "workers", "start"), [(1, 0, None), (3, 0, None), (2, 3, "fork"), (1, 1, "spawn")])
def test_the_batches_are_the_same_on_any_ranks_and_workers(opened, ranks, workers, start):
    data = opened()
    expected = data.rows(2 * 6, 9 * 6).tokens.reshape(7, 6, 16).tolist()
    datasets = [TorchDataset(data, 6, 9, start_step=2, rank=rank, world_size=ranks) for rank in range(ranks)]
    loaders = [DataLoader(d, batch_size=None, num_workers=workers, multiprocessing_context=start) for d in datasets]
    assert [[row for rows in step for row in rows] for step in zip(*map(ids, loaders), strict=True)] == expected
    assert len(loaders[0]) == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_saved_state_resumes_on_another_count_of_ranks(opened, workers):
    first, file = TorchDataset(opened(), 4, 9, rank=1, world_size=2), io.BytesIO()
    list(islice(DataLoader(first, batch_size=None, num_workers=workers), 3))
    if workers:
        with pytest.raises(DataError, match="read ahead"):
            first.state_dict()
    torch.save(first.state_dict(3) if workers else first.state_dict(), file)
    resumed = TorchDataset(opened(schedule={12: {"books": 1}}), 4, 20)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert ids(resumed) == opened(schedule={12: {"books": 1}}).rows(12, 80).tokens.reshape(17, 4, 16).tolist()


def test_persistent_workers_go_on_from_a_loaded_state(opened):
    dataset = TorchDataset(opened(), 4, 9)
    expected, loader = ids(dataset), DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    before = ids(islice(loader, 3))
    dataset.load_state_dict(dataset.state_dict(3))
    assert before + ids(loader) == expected


@pytest.mark.parametrize(("workers", "persist"), [(0, False), (2, False), (3, True)])
def test_a_stateful_loader_resumes_again_and_again(opened, workers, persist):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    seen, state = [], {}
    for count in (1, 3, 4, 9):
        dataset = TorchDataset(opened(), 4, 10, start_step=1)
        loader = stateful(dataset, batch_size=None, num_workers=workers, persistent_workers=persist)
        loader.load_state_dict(state)
        seen += ids(islice(loader, count))
        state = loader.state_dict()
    assert seen == ids(TorchDataset(opened(), 4, 10, start_step=1))


def test_a_state_of_version_1_loads():
    cache = Path(__file__).parent / "stored/text-v1"
    dataset = TorchDataset(lm_mixture_data_config({"text": cache}, {"text": 1}).open(6), 2, 9)
    dataset.load_state_dict(json.loads(cache.with_name("torch-state-v1.json").read_text()))
    assert dataset.start_step == 3


def test_a_changed_mixture_is_refused_with_what_changed(opened, caches):
    state = TorchDataset(opened(), 4, 9).state_dict(5)
    for data, size, message in [
        (opened({"wiki": 1, "code": 1}), 4, 'the share of "code" was 0.25 and is now 0.5'),
        (opened(components=caches | {"code": caches["books"]}), 4, 'the hash of the tokens of "code"'),
        (opened(schedule={19: {"books": 1}}), 4, 'the share of "books" from row 19 was not set'),
        (opened(unique_share={"wiki": 0.5}), 4, 'the count of rows in "wiki"'),
        (opened(seed=2), 4, "the seed was 1 and is now 2"),
        (opened(shuffle="full"), 4, "shuffle was"),
        (opened(seq_len=8), 4, "seq_len was 16 and is now 8"),
        (opened(), 8, "global_batch_size was 4 and is now 8"),
    ]:
        with pytest.raises(DataError, match=message):
            TorchDataset(data, size, 9).load_state_dict(state)


def test_mistakes_are_refused_before_training(opened, monkeypatch):
    with pytest.raises(DataError, match="split evenly"):
        TorchDataset(opened(), 5, 9, rank=0, world_size=2)
    with pytest.raises(DataError, match="would be read"):
        TorchDataset(opened(max_epochs=1), 4, 10**6)
    with pytest.raises(ValueError, match="shuffle"):
        DataLoader(TorchDataset(opened(), 4, 9), shuffle=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(DataError, match="init_process_group"):
        TorchDataset(opened(), 4, 9)

import json

import numpy as np
import pytest

import dataworkers as dw


def test_rows_are_nearly_full_and_no_sequence_is_split_or_lost(sequences):
    loader = dw.Loader(sequences, batching=dw.Pack(8, 512), shuffle=True)
    real, cells, found = 0, 0, []
    for batch, info in loader.with_info():
        assert batch.values.shape == (8, 512)
        assert len(json.dumps(loader.state_dict())) < 8000
        real, cells = real + np.count_nonzero(batch.segments), cells + batch.segments.size
        for row, slot in np.argwhere(info.mask):
            found.append(info.indices[row, slot])
            assert np.array_equal(
                batch.values[row][batch.segments[row] == slot + 1], sequences[found[-1]]
            )
    assert sorted(found) == list(range(len(sequences)))
    assert real >= 0.97 * cells


def test_segments_and_positions():
    batch = dw.Loader([[], [7, 8], [9]], batching=dw.Pack(1, 4)).get()
    assert [part.tolist() for part in batch] == [[[7, 8, 9, 0]], [[1, 1, 2, 0]], [[0, 1, 0, 0]]]


@pytest.mark.parametrize(
    ("last", "rows", "dropped"), [(None, [2, 2], 0), ("keep", [2, 1], 0), ("drop", [2], 1)]
)
def test_the_last_batch_has_empty_rows_unless_last_says_otherwise(last, rows, dropped):
    loader = dw.Loader([[1, 1]] * 3, batching=dw.Pack(2, 3), last=last)
    assert ([len(batch.values) for batch in loader], loader.stats().dropped_rows) == (rows, dropped)


def test_too_long():
    def packed(too_long):
        loader = dw.Loader([[1], [2] * 5, [3]], batching=dw.Pack(1, 3, too_long))
        return [batch.values.tolist() for batch in loader], loader.stats().dropped_rows

    with pytest.raises(dw.BatchError, match="item 1 has length 5"):
        packed("error")
    assert packed("alone") == ([[[1, 3, 0]], [[2] * 5]], 0)
    assert packed("skip") == ([[[1, 3, 0]]], 1)
    assert packed("cut") == ([[[1, 3, 0]], [[2] * 3]], 0)


def test_a_run_of_empty_sequences_shortens_no_batch_but_the_last():
    source = [np.ones(length) for length in [8] * 3 + [0] * 2000 + [8] * 8]
    batches = list(dw.Loader(source, batching=dw.Pack(4, 8), last="keep"))
    assert {len(batch.values) for batch in batches[:-1]} == {4}
    assert sum(batch.values.sum() for batch in batches) == 88


@pytest.mark.parametrize(("splits", "shuffle"), [(None, False), (3, False), (3, True)])
def test_concat_pads_only_the_last_row_and_resumes(splits, shuffle):
    lengths = [3, 0, 19, 1, 8, 8, 2, 5, 30, 7, 4]
    documents = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])

    def make():
        pack = dw.Pack(2, 8, concat=True)
        return dw.Loader(documents, batching=pack, splits=splits, shuffle=shuffle)

    batches = list(make())
    tokens = np.concatenate([batch.values.ravel() for batch in batches])
    real = tokens[: sum(lengths)].tolist()
    assert (sorted(real) if splits else real) == list(range(1, sum(lengths) + 1))
    assert len(tokens) == 96
    assert splits or batches[0].segments[0].tolist() == [1, 1, 1, 2, 2, 2, 2, 2]
    for saved in range(1, len(batches)):
        loader, resumed = make(), make()
        list(loader.steps(saved))
        resumed.load_state_dict(loader.state_dict())
        assert [b.values.tolist() for b in resumed] == [b.values.tolist() for b in batches[saved:]]


def test_concat_drops_a_row_that_is_not_full():
    loader = dw.Loader([np.ones(14, int)], batching=dw.Pack(2, 4, concat=True), last="drop")
    assert [batch.values.sum() for batch in loader] == [8]

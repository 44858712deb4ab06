import numpy as np
import pytest
from support import Items, optional, wait_until_idle

import dataworkers as dw
from dataworkers.assembly import nest


def test_rows_continue_and_resets_mark_the_starts():
    sequences = [100 * n + np.arange(1, length + 1) for n, length in enumerate((5, 12, 3, 9))]
    windows = list(dw.Loader(sequences, batching=dw.Lanes(2, 4)))
    assert [window.values[:, 0].tolist() for window in windows] == [
        [1, 101],
        [5, 105],
        [201, 109],
        [301, 0],
        [305, 0],
        [309, 0],
    ]
    assert [window.reset.nonzero()[0].tolist() for window in windows] == [
        [0, 1],
        [],
        [0],
        [0],
        [],
        [],
    ]
    assert [window.mask.sum() for window in windows] == [8, 5, 7, 4, 4, 1]


def test_map_gives_next_token_targets():
    loader = dw.Loader([[1, 2, 3, 4]], batching=dw.Lanes(1, 2), map=lambda s: (s[:-1], s[1:]))
    assert [[part.tolist() for part in w.values] for w in loader] == [
        [[[1, 2]], [[2, 3]]],
        [[[3, 0]], [[4, 0]]],
    ]


def test_an_lstm_fed_by_windows_gives_what_it_gives_on_whole_sequences():
    torch = optional("torch")
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3, 5).double().requires_grad_(False)
    sequences = [torch.rand(length, 3).double() for length in (5, 12, 3, 9, 1, 8, 17)]
    outputs = [[] for _ in sequences]
    state = (torch.zeros(1, 3, 5).double(),) * 2
    loader = dw.Loader(sequences, batching=dw.Lanes(3, 4), batch_axes=1, shuffle=True)
    for window, info in loader.with_info():
        output, state = lstm(window.values, tuple(s * ~window.reset[:, None] for s in state))
        for row in np.flatnonzero(info.mask):
            outputs[info.indices[row]].append(output[window.mask[:, row], row])
    for sequence, parts in zip(sequences, outputs, strict=True):
        assert torch.allclose(torch.cat(parts), lstm(sequence)[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("batching", [dw.Lanes(1, 2), dw.Pack(1, 9)])
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (([1, 2], [1]), "item 0 differ in length: field 0 2 and field 1 1"),
        ("text", "of type str, holds no sequence"),
        (None, "is None; to filter"),
    ],
)
def test_a_sample_that_is_not_one_sequence_is_named(batching, sample, message):
    with pytest.raises(dw.BatchError, match=message):
        dw.Loader([sample], batching=batching).get()


def test_a_sequence_under_way_that_changed_before_a_resume():
    def resumed(source, **options):
        loader = dw.Loader(lambda: iter([[1, 2, 3], [4]]), batching=dw.Lanes(1, 2))
        loader.get()
        after = dw.Loader(lambda: iter(source), batching=dw.Lanes(1, 2), **options)
        after.load_state_dict(loader.state_dict())
        return [window.values.tolist() for window in after]

    assert resumed([[1, 2, 3], [4]]) == [[[3, 0]], [[4, 0]]]
    assert resumed([[1, 2, 3], [4]], map=lambda s: [4 // (len(s) == 1)], max_skips=1) == [[[4, 0]]]
    for source in ([[1], [4]], [[1, 2, 9], [4]], []):
        with pytest.raises(dw.StateError, match="same data"):
            resumed(source)


@pytest.mark.threads
def test_windows_of_a_long_sequence_keep_to_the_buffer():
    with dw.Loader(
        Items(2, lambda _: np.ones(10**5)), batching=dw.Lanes(2, 4), buffer_batches=3, workers=2
    ) as loader:
        wait_until_idle(loader)
        assert loader.stats().buffered_batches == 3


def test_an_empty_list_beside_a_sequence_is_another_field():
    source = [{"tokens": [1, 2], "tags": ["a"]}, {"tokens": [3], "tags": []}]
    window = dw.Loader(source, batching=dw.Lanes(2, 2)).get()
    assert window.values["tags"] == [["a"], []]
    assert window.values["tokens"].tolist() == [[1, 2], [3, 0]]


def test_a_long_list_is_not_read_again_for_each_window(monkeypatch):
    read, holds_numbers = [], nest.holds_numbers
    monkeypatch.setattr(nest, "holds_numbers", lambda v: read.append(len(v)) or holds_numbers(v))
    assert len(list(dw.Loader([list(range(1000))], batching=dw.Lanes(1, 10)))) == 100
    assert 0 < read.count(1000) < 10

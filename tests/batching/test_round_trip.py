"""From the batches of each of the four, the sequences can be rebuilt exactly, across resumes."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Items, assert_same, examples, through_json

import dataworkers as dw

pytestmark = pytest.mark.threads_too


def sample(index, length):
    tokens = 100 * index + np.arange(1, length + 1)
    frames = np.stack([tokens, -tokens], 1).astype("f4")
    return {"tokens": tokens, "frames": frames, "label": index, "name": f"n{index}"}


def by_row(array, axis):
    return array.swapaxes(0, 1) if axis else array


def unpad(batch, info, axis, found):
    assert not by_row(batch["tokens"].mask, axis)[~info.mask].any()
    for row in np.flatnonzero(info.mask):
        own = {"label": int(batch["label"][row]), "name": batch["name"][row]}
        for key in ("tokens", "frames"):
            values, lengths, mask = batch[key]
            real = by_row(mask, axis)[row]
            assert real.tolist() == [step < lengths[row] for step in range(len(real))]
            assert not by_row(values, axis)[row][~real].any()
            own[key] = by_row(values, axis)[row][real]
        found.append((info.indices[row], own))


def unpack(batch, info, axis, found):
    segments, positions = by_row(batch.segments, axis), by_row(batch.positions, axis)
    assert not by_row(batch.values["tokens"], axis)[segments == 0].any()
    for row, slot in np.argwhere(info.mask):
        cells = segments[row] == slot + 1
        assert positions[row][cells].tolist() == list(range(cells.sum()))
        own = {key: by_row(batch.values[key], axis)[row][cells] for key in ("tokens", "frames")}
        own |= {
            "label": int(batch.values["label"][row][slot]),
            "name": batch.values["name"][row][slot],
        }
        found.append((info.indices[row, slot], own))


def lane_reader():
    lanes = {}

    def read(window, info, axis, found):
        mask = by_row(window.mask, axis)
        assert not mask[~info.mask].any()
        for row in np.flatnonzero(info.mask):
            own = {
                key: by_row(window.values[key], axis)[row][mask[row]]
                for key in ("tokens", "frames")
            }
            if window.reset[row]:
                lanes[row] = own | {
                    "label": int(window.values["label"][row]),
                    "name": window.values["name"][row],
                }
                found.append((info.indices[row], lanes[row]))
            else:
                assert lanes[row]["label"] == info.indices[row]
                lanes[row].update({key: np.concatenate([lanes[row][key], own[key]]) for key in own})

    return read


@settings(max_examples=examples(300))
@given(
    lengths=st.lists(st.integers(0, 12), max_size=25),
    copies=st.sampled_from([1, 1, 1, 12]),  # enough to overflow the pool of Pack
    kind=st.sampled_from(["pad", "buckets", "edges", "lanes", "pack"]),
    order=st.sampled_from(["plain", "shuffle", "stream", "sampler"]),
    bad=st.sets(st.integers(1, 24), max_size=2),
    world=st.integers(1, 3),
    axis=st.integers(0, 1),
    ordered=st.booleans(),
    legs=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), max_size=3),
)
def test_sequences_can_be_rebuilt(lengths, copies, kind, order, bad, world, axis, ordered, legs):
    lengths = lengths * copies
    bucketed = kind in ("buckets", "edges")

    def checked(index):
        if index in bad:
            raise OSError(index)
        return sample(index, lengths[index])

    def make(rank, **options):
        source = Items(len(lengths))
        if order == "stream" and not bucketed:
            source, options["shuffle"] = (lambda: iter(range(len(lengths)))), 4
        elif order == "sampler" and not bucketed:
            options["sampler"] = range(len(lengths))[::-1]
        else:
            options["shuffle"] = order != "plain"
        options |= {
            "pad": {"batch_size": 3, "collate": dw.Pad(multiple=2), "last": "pad"},
            "buckets": {"batching": dw.Buckets(lengths, 24)},
            "edges": {"batching": dw.Buckets(lengths, 24, edges=[3, 8, 12])},
            "lanes": {"batching": dw.Lanes(3, 4)},
            "pack": {"batching": dw.Pack(2, 12)},
        }[kind]
        return dw.Loader(
            source,
            map=checked,
            batch_axes=axis,
            shard=(rank, world),
            max_skips=len(bad),
            timeout=20,
            **options,
        )

    found, step_counts = [], set()
    for rank in range(world):
        steps, state = [], None
        for count, workers in [*legs, (None, 2)]:
            loader = make(rank, workers=workers, ordered=ordered)
            if state is not None:
                loader.load_state_dict(state)
            if loader.epoch == 0:
                steps += itertools.islice(loader.with_info(), count)
            state = through_json(loader.state_dict())
            loader.stop()
        if ordered:
            assert_same(steps, list(make(rank, workers=0).with_info()))
        read = {"lanes": lane_reader(), "pack": unpack}.get(kind, unpad)
        for batch, info in steps:
            read(batch, info, axis, found)
            assert not bucketed or batch["tokens"].values.size <= 24
        if bucketed:
            step_counts |= {len(steps), len(loader)}
    assert len(step_counts) <= 1
    assert sorted(index for index, _ in found) == sorted(set(range(len(lengths))) - bad)
    for index, own in found:
        assert_same(
            dict(sorted(own.items())), dict(sorted(sample(int(index), lengths[index]).items()))
        )

"""Packed rows for Hugging Face's causal language models."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataworkers.batching.pack import Packed

IGNORED = -100  # A token with this label has no loss.
_MASKS = ("completion_mask", "assistant_masks")
# Rounding may change a document's logits by this share of what other tokens in its place would.
# Less is put down to it if the model has convolutions, whose leak is small until they are trained.
_ROUNDING, _ROUNDING_WITH_CONVOLUTIONS = 1e-2, 1e-5


def causal_lm(batch: Packed) -> dict[str, Any]:
    """A `transform` from a batch of `Pack` to the arguments of a Hugging Face causal model.

    No token attends to another document or is predicted from one, and padding has no loss. That
    needs a model which finds the documents by `position_ids`. `integrate` refuses any other.

    A sample is an array of tokens, or a dict with "input_ids". The dict's "labels" (not shifted),
    "completion_mask" and "assistant_masks" say which tokens have a loss. Other fields are left out,
    but one that differs between a document's tokens may be meant as a mask, and is refused.
    """
    if not isinstance(batch, Packed):
        raise TypeError(
            f"causal_lm takes a Packed, not a {type(batch).__name__}; give the loader "
            "batching=dw.Pack(rows, length)"
        )
    fields = batch.values if isinstance(batch.values, Mapping) else {"input_ids": batch.values}
    segments = np.asarray(batch.segments)
    is_padding, is_first = segments == 0, np.ones(segments.shape, bool)
    is_first[:, 1:] = segments[:, 1:] != segments[:, :-1]
    goes_on = ~(is_first | is_padding)[:, 1:]
    if (np.diff(np.asarray(batch.positions)) != 1)[goes_on].any():
        raise ValueError("causal_lm needs batches of [rows, length]; leave out batch_axes")

    tokens = _field(fields, "input_ids", segments.shape)
    for name in fields.keys() - {"input_ids", "labels", "position_ids", *_MASKS}:
        is_by_token = getattr(field := fields[name], "shape", None) == segments.shape
        if is_by_token and np.asarray(field[:, 1:] != field[:, :-1])[goes_on].any():
            raise ValueError(
                f'causal_lm would ignore {name!r}; name it "labels" or "completion_mask" if it '
                "says which tokens have a loss, or else leave it out in map"
            )
    labels = _field(fields, "labels" if "labels" in fields else "input_ids", segments.shape)
    tokens[is_padding], labels[is_first | is_padding] = 0, IGNORED
    for name in fields.keys() & _MASKS:
        labels[_field(fields, name, segments.shape) == 0] = IGNORED

    # A row's padding counts as one more document, as flash attention must be told of every cell.
    edges = np.append(np.flatnonzero(is_first), segments.size)
    lengths = np.diff(edges)
    positions = np.arange(segments.size) - np.repeat(edges[:-1], lengths)
    # Given an attention mask or a cache, transformers would not look for documents in a row.
    return {
        "input_ids": torch.from_numpy(tokens),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(positions.reshape(segments.shape)),
        "use_cache": False,
        **{f"cu_seq_lens_{side}": torch.from_numpy(edges.astype(np.int32)) for side in "qk"},
        **{f"max_length_{side}": int(lengths.max()) for side in "qk"},
    }


def _field(fields: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Check a field that has a whole number for each token, and return a copy of it."""
    field = fields.get(name)
    if getattr(field, "shape", None) != shape or np.asarray(field).dtype.kind not in "biu":
        raise ValueError(
            f"causal_lm needs {name!r} to hold a whole number for each token; have map return an "
            'array of tokens, or a dict with "input_ids" and any labels or masks of that length'
        )
    return np.asarray(field).astype(np.int64)


def is_packed(batch: Any) -> bool:
    """Whether a batch has the form that `causal_lm` gives."""
    return isinstance(batch, Mapping) and {"cu_seq_lens_q", "labels"} <= batch.keys()


def check_documents_stay_apart(model: Any, unwrapped: Any, device: Any) -> None:
    """Refuse a Hugging Face model in which a packed document would see the one before it.

    `unwrapped` is `model` without what distributes it. Other kinds of model pass.
    """
    parts = (part for part in model.modules() if hasattr(type(part), "can_generate"))
    if (inner := next((part for part in parts if part.can_generate()), None)) is None:
        return
    if "position_ids" not in inspect.signature(type(inner).forward).parameters:
        cause = "it takes no position_ids"
    elif hasattr(unwrapped, "can_generate") and _leaks(model, inner.config, device):
        cause = "a trial changed a document's logits by changing the one before it"
    else:
        return
    raise ValueError(
        f"{type(inner).__name__} does not keep packed documents apart: {cause}. Give it one "
        "document in each row, with dw.Buckets or dw.Pad in place of dw.Pack and causal_lm"
    )


def _leaks(model: Any, config: Any, device: Any) -> bool:
    """Whether a packed document's logits change when only the document before it does."""
    tokens = np.array([[3, 4, 5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 7, 8, 9, 10]])
    tokens %= getattr(config, "vocab_size", None) or 16
    segments, positions = np.divmod(np.tile(np.arange(4, 12), (2, 1)), 4)
    batch = causal_lm(Packed(tokens, segments, positions))
    del batch["labels"]
    inputs = {
        key: each.to(device) if torch.is_tensor(each) else each for key, each in batch.items()
    }
    modes = {part: part.training for part in model.modules()}
    try:
        with torch.no_grad():
            logits = model.eval()(**inputs)[0].float()
    finally:
        for part, training in modes.items():
            part.training = training
    change = (logits[0] - logits[1]).abs()
    convolves = any(isinstance(part, torch.nn.Conv1d) for part in modes)
    rounding = _ROUNDING_WITH_CONVOLUTIONS if convolves else _ROUNDING
    return bool(change[4:].mean() > rounding * change[:4].mean())

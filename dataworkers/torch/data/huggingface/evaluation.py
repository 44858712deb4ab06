"""Has a Trainer's evaluation count each row of a `dw.Loader` once, whatever its batches' sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from dataworkers.torch.data.huggingface.fitted import FittedLoader
from dataworkers.torch.packing import IGNORED, is_packed


def evaluate(trainer: Any, loader: FittedLoader, loop: Callable[[], Any]) -> Any:
    """Run `loop` with the loss weighted by real rows, or by tokens if batches are `causal_lm`'s.

    The Trainer repeats a batch's loss `eval_batch_size` times, and gathers that before all else.
    """
    from accelerate.utils import recursively_apply

    weighted_losses: list[Any] = []

    def real_rows_of(tensor: Any) -> Any:
        return loader.without_filler(tensor) if tensor.ndim else tensor

    def step(predict: Callable[..., Any], model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        weight = int(loader.real_rows.sum())
        if is_packed(inputs):
            weight = int((inputs["labels"] != IGNORED).sum())
        elif weight:  # A batch of nothing but filler is run too, as the model may have collectives.
            inputs = recursively_apply(real_rows_of, inputs)
        loss, *rest = predict(model, inputs, *more, **named)
        if loss is not None:
            weighted_losses.append(loss.repeat(weight))
        return loss, *rest

    def gather(results: Any) -> Any:
        if weighted_losses:
            return loader.join_ranks(weighted_losses.pop())
        return loader.gather_for_metrics(results, trainer.args.eval_use_gather_object)

    with (
        _assigned(trainer, "prediction_step", functools.partial(step, trainer.prediction_step)),
        _assigned(trainer, "gather_function", gather),
        # With it, a rank's loss is a share of the whole step's, and not the mean of its own batch.
        _assigned(trainer.args, "average_tokens_across_devices", False),
        # This gives every evaluation the same batches, also in a resumed run.
        _assigned(loader, "fixed_epoch", 0),
    ):
        return loop()


@contextlib.contextmanager
def _assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)

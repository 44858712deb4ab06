"""`Mix`: several sources, in stated shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_args

from dataworkers.core.checks import check_choice
from dataworkers.options import Options
from dataworkers.sources.index_deal import IndexDealer
from dataworkers.sources.indexed_mix import IndexedMixSource
from dataworkers.sources.recognise import indexed_form
from dataworkers.sources.shards import ShardDealer, Shards
from dataworkers.sources.source import Dealer, Source
from dataworkers.sources.split_source import SplitSource, needs_splits
from dataworkers.splits.weights import By, MixTerms, Shares, Until, Weights, checked_stages


class Mix:
    """The samples of `sources`, a dict by name of indexed sources and `Shards`.

    Args:
        weights: Each source's share of what is delivered, after `map`: a dict by name, or a
            schedule `[(from_step, dict), ...]`. With None, every row comes once.
        by: Whether shares count "rows" or "tokens", which are a sample's length.
        until: What happens when a source runs out. With "first" the epoch ends, with "all" the
            others go on, and with "never" it is repeated. It must be stated with `weights`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | None = None,
        *,
        by: By = "rows",
        until: Until | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(n, str) for n in sources):
            raise TypeError('sources must be a dict by name, as in {"web": web, "code": code}')
        if not sources:
            raise ValueError("sources is empty; Mix needs at least one")
        check_choice("by", by, *get_args(By))
        self.sources = dict(sources)
        self._members = [_member(name, source) for name, source in sources.items()]
        names = tuple(sources)
        stages = self._by_size() if weights is None else checked_stages(weights, names)
        self._terms = MixTerms(names, stages, by, _checked_until(until, weights is not None))
        for source, (name, member) in enumerate(zip(names, self._members, strict=True)):
            is_used = any(stage.weights[source] for stage in stages)
            if until == "never" and is_used and not isinstance(member, Shards) and not len(member):
                raise ValueError(f"the source {name!r} is empty, so it cannot repeat; give it 0")

    def _by_size(self) -> tuple[Shares]:
        """So that the sources run out together, as far as can be told without reading them."""
        members = self._members
        sizes = [len(member.files if isinstance(member, Shards) else member) for member in members]
        are_alike = len({isinstance(member, Shards) for member in members}) == 1
        return (Shares(0, tuple(float(size or 1) if are_alike else 1.0 for size in sizes)),)

    def __dataworkers_source__(self, options: Options) -> Source:
        terms, members = self._terms, self._members
        has_shards = any(isinstance(member, Shards) for member in members)
        # A stage must begin at a known place, so every step must take the same number of them.
        closes_gaps = options.max_skips and not options.sharded
        is_irregular = closes_gaps or not options.ordered or options.prefetch_next_epoch
        is_indexed = terms.by == "rows" and not (len(terms.stages) > 1 and is_irregular)
        if is_indexed and not (has_shards or options.sequences or needs_splits(options)):
            return IndexedMixSource(options, members, terms)
        dealers: list[Dealer] = [
            ShardDealer(member) if isinstance(member, Shards) else IndexDealer(member)
            for member in members
        ]
        return SplitSource(options, dealers, terms)


def _member(name: str, source: Any) -> Any:
    if isinstance(source, Shards):
        return source
    member = None if isinstance(source, str) else indexed_form(source)
    if member is None:
        raise TypeError(
            f"a Mix takes indexed sources and dw.Shards, but {name!r} is a "
            f"{type(source).__name__}; give its files to dw.Shards, with a function that reads one"
        )
    return member


def _checked_until(until: Until | None, has_weights: bool) -> Until:
    if until is None and has_weights:
        raise ValueError(
            'with weights, say what happens when a source runs out: until="first" (the epoch '
            'ends), "all" (the others go on) or "never" (it is repeated)'
        )
    if until is not None:
        check_choice("until", until, *get_args(Until))
    if until not in (None, "all") and not has_weights:
        raise ValueError(f"until={until!r} needs weights; with none, every row comes once")
    return until or "all"

"""Feeds models: every row exactly once, reproducible, resumable, never hanging."""

from dataworkers import formats, testing
from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes, Window
from dataworkers.batching.pack import Pack, Packed
from dataworkers.batching.pad import Pad, Padded
from dataworkers.coordination.coordinator import Coordinator, global_coordinator
from dataworkers.coordination.data_input import init_data_input_workers
from dataworkers.core.public import claim_public_names
from dataworkers.core.scope import Context, context, rng
from dataworkers.errors import (
    BatchError,
    EndOfData,
    FetchTimeout,
    StateError,
    Stopped,
    TraceError,
    WorkerError,
)
from dataworkers.loader import Info, Loader
from dataworkers.nets.net import Net, load, same_graph, trace
from dataworkers.nets.workspace import Workspace
from dataworkers.sources.arrays import Arrays
from dataworkers.sources.cached import Cached
from dataworkers.sources.chunks import Chunks
from dataworkers.sources.fetcher import Fetcher
from dataworkers.sources.mix import Mix
from dataworkers.sources.shards import Shards
from dataworkers.sources.split import split
from dataworkers.sources.windows import SlidingWindows
from dataworkers.state.merge import merge_states
from dataworkers.stats import Skipped, Stats

__version__ = "0.1.0"

__all__ = [
    "Arrays",
    "BatchError",
    "Buckets",
    "Cached",
    "Chunks",
    "Context",
    "Coordinator",
    "EndOfData",
    "FetchTimeout",
    "Fetcher",
    "Info",
    "Lanes",
    "Loader",
    "Mix",
    "Net",
    "Pack",
    "Packed",
    "Pad",
    "Padded",
    "Shards",
    "Skipped",
    "SlidingWindows",
    "StateError",
    "Stats",
    "Stopped",
    "TraceError",
    "Window",
    "WorkerError",
    "Workspace",
    "context",
    "formats",
    "global_coordinator",
    "init_data_input_workers",
    "load",
    "merge_states",
    "rng",
    "same_graph",
    "split",
    "testing",
    "trace",
]

claim_public_names(__name__)

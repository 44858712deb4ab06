"""Feeds models: every row exactly once, reproducible, resumable, never hanging."""

from dataworkers import testing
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
from dataworkers.model.coordinator import Coordinator, global_coordinator
from dataworkers.model.data_input import init_data_input_workers
from dataworkers.model.net import Net, load, same_graph, trace
from dataworkers.model.workspace import Workspace
from dataworkers.scope import Context, context, rng
from dataworkers.sequences.buckets import Buckets
from dataworkers.sequences.lanes import Lanes, Window
from dataworkers.sequences.pack import Pack, Packed
from dataworkers.sequences.pad import Pad, Padded
from dataworkers.sources import Arrays, Chunks, Fetcher
from dataworkers.stats import Skipped, Stats

__version__ = "0.1.0"

__all__ = [
    "Arrays",
    "BatchError",
    "Buckets",
    "Chunks",
    "Context",
    "Coordinator",
    "EndOfData",
    "FetchTimeout",
    "Fetcher",
    "Info",
    "Lanes",
    "Loader",
    "Net",
    "Pack",
    "Packed",
    "Pad",
    "Padded",
    "Skipped",
    "StateError",
    "Stats",
    "Stopped",
    "TraceError",
    "Window",
    "WorkerError",
    "Workspace",
    "context",
    "global_coordinator",
    "init_data_input_workers",
    "load",
    "rng",
    "same_graph",
    "testing",
    "trace",
]

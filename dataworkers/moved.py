"""The old names of modules, by which users' pickles of our public classes still refer to them."""

import importlib
import sys

_NEW_NAMES = {
    "model": "nets",
    "model.net": "nets.net",
    "model.ops": "nets.ops",
    "model.traced": "nets.traced",
    "model.workspace": "nets.workspace",
    "planning": "nets.optimizer",
    "planning.plan": "nets.optimizer.plan",
    "planning.program": "nets.optimizer.program",
    "position": "core.position",
    "scope": "core.scope",
    "sequences": "batching",
    "sequences.buckets": "batching.buckets",
    "sequences.lanes": "batching.lanes",
    "sequences.pack": "batching.pack",
    "sequences.pad": "batching.pad",
    "tracing": "nets.tracing",
    "tracing.functions": "nets.tracing.functions",
    "tracing.graph": "nets.tracing.graph",
    "tracing.structures": "nets.tracing.structures",
}


def register_old_names() -> None:
    for old, new in _NEW_NAMES.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f"{__package__}.{new}")
    # This one was a module, and is now a package with a module for each of its classes.
    package = sys.modules[__package__]
    for name in ("Arrays", "Chunks", "Fetcher"):
        setattr(package.sources, name, getattr(package, name))

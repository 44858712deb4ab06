"""The two nets of a Caffe2 model. It has no layers: add a model's step with `net.call`."""

from __future__ import annotations

from dataworkers.caffe2.core import Net

__all__ = ["ModelHelper"]


class ModelHelper:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or "model"
        self.net = Net(self.name)
        self.param_init_net = Net(f"{self.name}_init")

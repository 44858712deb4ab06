"""The exceptions. Ended, stopped, late and broken are different things, so each has its own."""


class EndOfData(Exception):
    """There is no more data.

    Raise it from a `Fetcher` or `Chunks` function. `Loader.get` raises it at an epoch's end.
    """


class Stopped(RuntimeError):
    """The loader was stopped. It keeps its position, and `start()` goes on from there."""


class FetchTimeout(TimeoutError):
    """No batch came in time. Nothing is lost, and reading can go on."""


class BatchError(ValueError):
    """Rows cannot be joined without changing them."""


class WorkerError(RuntimeError):
    """A worker failed in a way that cannot be raised as it is, such as by `SystemExit`."""


class StateError(ValueError):
    """A state cannot be saved or loaded exactly."""


class TraceError(TypeError):
    """A function does something that a net cannot record."""

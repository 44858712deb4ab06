"""Optional libraries: importing one when it is needed, and knowing its classes without that."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import it, or say which extra brings it. A broken installation gives its own error."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        message = f"{needed_by} needs {module}: pip install 'dataworkers[{extra}]'"
        raise ModuleNotFoundError(message, name=module) from None


def is_kind_of(kind: type, module: str, *names: str) -> bool:
    """Whether `kind` derives from one of these classes. None can if `module` was never imported."""
    found = sys.modules.get(module)
    bases = [getattr(found, name, None) for name in names] if found else []
    return any(isinstance(base, type) and issubclass(kind, base) for base in bases)

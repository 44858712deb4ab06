"""Optional libraries: importing one when it is needed, and knowing its classes without that."""

from __future__ import annotations

import functools
import importlib
import os
import site
import sys
import sysconfig
from types import ModuleType

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = tuple(os.path.join(folder, "") for folder in _FOLDERS)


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


@functools.lru_cache(maxsize=4096)
def is_users_module(name: object) -> bool:
    """Whether it is neither installed, nor built in, nor ours."""
    package = str(name).partition(".")[0]
    if package == "dataworkers" or package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(str(name)) or sys.modules.get(package)
    if module is None or name == "__main__":
        return not package.startswith(("_", "pybind")) or package.startswith("__")
    file = vars(module).get("__file__") or vars(sys.modules.get(package, module)).get("__file__")
    if not isinstance(file, str):
        return True
    # uv, Nix and Bazel also put the packages of other environments on the path.
    return not file.startswith(_LIBRARIES) and f"{os.sep}site-packages{os.sep}" not in file

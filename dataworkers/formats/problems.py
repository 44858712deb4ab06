"""The errors that all formats share."""

from __future__ import annotations

import os
import re

File = str | os.PathLike[str]


def name_of(file: File) -> str:
    """How a message names a file. A URL's password and query are left out, as they may be keys."""
    name = re.sub(r"(https?://)(?:[^/]*@)?([^?]*).*", r"\1\2", os.fspath(file), flags=re.DOTALL)
    return re.sub(r"://[^/@]*:[^/@]*@", "://", name)


def damaged(name: str, evidence: str) -> ValueError:
    """It is no `OSError`, because to try again would not help."""
    return ValueError(f"{name} is truncated or damaged: {evidence}. Copy or write it again")


def changed(name: str) -> ValueError:
    """To read on would join the start of one file to the end of another."""
    return ValueError(
        f"{name} changed on the server while it was being read. Give new data a new name"
    )

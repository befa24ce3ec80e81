"""Where the installed torch is, and what it has."""

import os
from typing import Any

import torch

import ebbtide

# Code in these is torch's or ebbtide's, and not the program's.
OWN_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, ebbtide.__file__))


def attributes(owner: object, *names: str) -> list[Any]:
    """Those that this torch has."""
    return [getattr(owner, name) for name in names if hasattr(owner, name)]

"""Whose code a file is. The line to show is the innermost one of the highest ownership."""

from __future__ import annotations

import functools
import re

RUNTIME, LIBRARY, USER = range(3)

_TORCH = re.compile(r"(-packages|/pytorch)/torch/|/torch/(distributed|autograd|nn/modules)/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_PYTHON = re.compile(r"^<(?!stdin|ipython)|/lib(64)?/python\d\.\d+t?/|/_rankwatch_probe/")


@functools.lru_cache(maxsize=4096)
def ownership(file: str) -> int:
    if _TORCH.search(file):
        return RUNTIME
    if _INSTALLED.search(file):
        return LIBRARY
    return RUNTIME if _PYTHON.search(file) else USER

"""Which torch this is, and so which bridge it needs."""

from typing import Literal

import torch


def bridge_name() -> Literal["Python", "C++"]:
    """From torch 2.14 a Python class can subclass c10d's ``Backend``. Before, a C++ one forwards to it."""
    major, minor = torch.__version__.split(".")[:2]
    return "Python" if (int(major), int(minor)) >= (2, 14) else "C++"

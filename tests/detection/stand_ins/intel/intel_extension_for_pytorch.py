"""Stands in for the extension, which means to end a process that imports it under the wrong torch."""

import os
from importlib.metadata import version

import torch

if version("intel-extension-for-pytorch").split(".")[:2] != torch.__version__.split(".")[:2]:
    os._exit(127)

"""Speaks this torch release's c10d, and holds the engine's groups for it.

It may import the engine. Nothing else on the data path knows c10d's private API.
"""

import importlib

# torch's hook imports `registration`, which must not be half imported at that moment.
importlib.import_module("torch")

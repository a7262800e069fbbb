"""For processes that a framework starts, which find a backend only by its entry point."""

import os

import pytest

from every_backend import generated
from vendor_stand_ins import write_distribution

#: ``acme`` is the package that ``accel-plugins new`` writes for a transport.
on_installed = pytest.mark.parametrize("backend", ["shm", "simccl", "acme"])


def environment_for(backend, folder):
    """Return the variables under which a new process has that backend, and its device."""
    if backend == "simccl":
        return os.environ | {"ACCEL_PLUGINS_SIM": "4"}
    if backend != "acme":
        return dict(os.environ)
    write_distribution(folder, "acme", entry_points="[accel_plugins]\nacme = accel_acme.backend:AcmePlugin")
    return os.environ | {"PYTHONPATH": f"{folder}:{generated('transport', 'cpu').name}/acme/src"}

"""gloo, with the declaration that ``--capabilities`` wrote to the file named in OBSERVED."""

import os
import runpy

import accel_plugins
from conformance.stand_ins import Alias


@accel_plugins.register
class Pasted(Alias):
    """What a vendor has after pasting the file into a plugin."""

    name = "pasted"
    capabilities = runpy.run_path(os.environ["OBSERVED"])["capabilities"]

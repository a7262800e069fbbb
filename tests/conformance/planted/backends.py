import accel_plugins
from conformance.planted import FAULTS

for fault in FAULTS:
    accel_plugins.register(fault.plugin)

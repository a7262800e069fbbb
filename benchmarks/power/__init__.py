"""Plants faults mechanically, for ``suite_power.py``."""

"""The machinery of the faults level, whose scenarios are in ``cases/faults``."""

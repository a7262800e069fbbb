"""One package for each level. Every module in them that defines ``cases(setting)`` is part of the suite."""

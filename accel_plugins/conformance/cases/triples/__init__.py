"""The level at which three dimensions of a call vary at once."""

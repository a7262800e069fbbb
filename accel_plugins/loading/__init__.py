"""Finds plugins, checks their declarations, and builds their C++."""

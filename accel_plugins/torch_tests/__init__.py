"""Runs tests that are written on torch's test classes, on any backend and device."""

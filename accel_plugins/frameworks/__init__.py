"""Adapters to frameworks that make their own process groups. Each module imports its framework."""

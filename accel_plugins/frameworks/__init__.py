"""Adapters to frameworks that make their own process groups. Only an adapter imports its framework."""

"""Finds the accelerator that is really present, starts its backend, and explains the choice."""

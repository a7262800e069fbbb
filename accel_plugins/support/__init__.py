"""Helpers that several parts of the SDK share. No vendor needs them."""

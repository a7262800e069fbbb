"""Speaks this torch release's c10d. The only package of the SDK that uses torch's private API."""

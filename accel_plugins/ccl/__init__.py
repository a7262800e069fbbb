"""Drives an NCCL-like C library through ctypes, from a table of how it differs from NCCL."""

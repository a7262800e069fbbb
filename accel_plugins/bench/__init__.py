"""Latency and bandwidth of any backend, with the conventions of nccl-tests."""

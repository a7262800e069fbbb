"""Runs routes: their steps, the two executors, operations, streams, pinned storages and callbacks.

It decides on which thread and stream work runs, never what runs. It may import ``transport`` and below.
"""

"""One vendor Communicator, fitted to its declaration: its dtypes, its alignment, its sizes and its device.

This is the only room that calls a Communicator. It may import ``supervision``.
"""

"""One vendor Communicator, fitted to its declaration: its dtypes, its alignment, its sizes and its device.

Every route calls its Communicator through this layer. It may import ``supervision``.
"""

"""Turns a Communicator into every operation of ``torch.distributed``. See docs/architecture.md.

Its layers are ``group``, ``dispatch``, ``planning``, ``execution``, ``transport`` and ``supervision``. Each
imports only those after it, and the modules here, which all of them share.
"""

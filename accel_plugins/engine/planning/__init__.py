"""Turns a call into a ``Route``: native, derived, composed, or through the host.

It reads declarations and touches no tensor, rank or Communicator. It may import ``execution`` and below.
"""

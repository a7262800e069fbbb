"""Takes a user's call: checks it, finds its plan, records it and hands it to an executor.

A group has one channel for collectives and one for messages. It may import ``planning`` and below.
"""

"""Watches groups: their health, deadlines and peers' deaths, and records what they do.

It is handed callables, and imports no other layer. Every failure goes to ``Health``, which stops the group.
"""

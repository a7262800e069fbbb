"""A simulated accelerator, ``sim``, and its backend, ``simccl``. Importing it loads no torch."""

"""Turns a Communicator into every operation of ``torch.distributed``. See docs/architecture.md."""

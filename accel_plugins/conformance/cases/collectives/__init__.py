"""The default level: each operation of ``torch.distributed``, against values computed locally."""

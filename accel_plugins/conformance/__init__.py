"""The conformance suite. It calls public ``torch.distributed`` only, so it works on any backend."""

"""The ``torch.backends`` hook, which torch calls at the end of its own import."""

import warnings


def register_backends() -> None:
    """Tell torch the name and device of every installed plugin. An exception here would break the import."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            from accel_plugins.bridge.registration import announce
            from accel_plugins.registry import registry

            registry.watch(announce)
    except Exception as error:
        warnings.warn(f"accel-plugins could not register its backends: {error!r}", stacklevel=1)

"""Stands in for habana-torch-plugin 1.19, with gloo on CPU tensors where it has HCCL."""


def autoload():
    import habana_frameworks.torch  # noqa: F401

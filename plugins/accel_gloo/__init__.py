"""torch's own CPU backend, described."""

from accel_plugins import Capabilities, NativePlugin, Probe, Support

_INTEGERS = ("uint8", "int8", "int32", "int64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOVED = Support(dtypes=("bool", *_INTEGERS, *_FLOATS, "complex64", "complex128"))
_REDUCED = (
    Support(dtypes=("bool", *_INTEGERS), reduce_ops=("sum", "product", "min", "max", "band", "bor", "bxor")),
    Support(dtypes=_FLOATS, reduce_ops=("sum", "product", "min", "max")),
)


class Gloo(NativePlugin):
    name = "gloo"
    device_type = "cpu"
    evidence = "cpu library"
    environment = ("GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT", "TORCH_GLOO_LAZY_INIT")
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(("transfer", "broadcast", "all_gather", "gather", "scatter"), _MOVED),
            **dict.fromkeys(("all_to_all", "all_to_all_v", "barrier"), _MOVED),
            **dict.fromkeys(("all_reduce", "reduce", "reduce_scatter"), _REDUCED),
        },
        refuses=(
            "stacked_all_gather",
            "stacked_reduce_scatter",
            "uneven_all_gather",
            "ragged_all_to_all",
            "self_send",
        ),
        supports_coalescing=False,
        tags=True,
        any_source=True,
    )

    def probe(self) -> Probe:
        import torch.distributed as dist

        if dist.is_available() and dist.is_gloo_available():
            return Probe(devices=1)
        return Probe(0, "not built in", "this torch was built without gloo", "install a torch that has it")

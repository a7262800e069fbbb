"""What frameworks need of a device, each with a few lines that show its lack with no backend."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Something that a device may be unable to do.

    :param need: Who needs it, as the start of a sentence.
    :param check: Raises, or ends its process, if ``device`` lacks it.
    :param cases: The suite's cases that do this themselves, whatever the backend, as an expression for
        ``-k``.
    :param symptom: What torch says in such a case, if not what ``check`` raises.
    :param repair: Replaces torch's function of the gap's name. A wrong value is the device's only if this
        puts it right.
    :param is_supplied: A group on an SDK backend makes up for it.
    """

    need: str
    check: str
    cases: str = ""
    symptom: str = ""
    repair: str = ""
    is_supplied: bool = False

    @property
    def sentence(self) -> str:
        return f"{self.need}, and this device can't" + ". An SDK group supplies that" * self.is_supplied

    def script(self, device: object, imports: tuple[str, ...] = ()) -> str:
        lines = [f"import {', '.join(('torch', *imports))}", f"device = torch.device('{device}')"]
        return "\n".join([*lines, textwrap.dedent(self.check).strip()])


#: If this fails, no other says anything.
BASIC = "copy"
GAPS = {
    BASIC: Gap(
        need="Every collective needs to copy a tensor to the device and back",
        check="assert torch.ones(2).to(device).cpu().tolist() == [1, 1]",
    ),
    "storage": Gap(
        need="FSDP and distributed checkpoint need to get a tensor's storage",
        check="torch.ones(2).to(device).untyped_storage().data_ptr()",
        cases="fsdp1 or fsdp2 or checkpoint",
    ),
    "resize": Gap(
        need="FSDP2 and FSDP1 need to resize a storage",
        check="""
            tensor = torch.ones(4).to(device)
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(16)
            assert tensor.copy_(torch.arange(4.0)).cpu().tolist() == [0, 1, 2, 3]
        """,
        cases="fsdp1 or fsdp2",
    ),
    "freed_storage": Gap(
        need="FSDP1 needs to give a tensor other memory once its storage has been freed",
        check="""
            tensor = torch.ones(4).to(device)
            tensor.untyped_storage().resize_(0)
            tensor.set_(torch.ones(2).to(device))
        """,
        cases="fsdp1",
    ),
    "streams": Gap(
        need="FSDP and distributed checkpoint need to make streams and events through the device's module",
        check="""
            module = torch.get_device_module(device)
            with module.stream(module.Stream()):
                module.current_stream().wait_event(module.current_stream().record_event(module.Event()))
        """,
        is_supplied=True,
    ),
    "synchronize": Gap(
        need="FSDP and distributed checkpoint need to call the module's synchronize",
        check="torch.get_device_module(device).synchronize()",
        is_supplied=True,
    ),
    "set_device": Gap(
        need="A device mesh, and several ranks on a host, need to call the module's set_device",
        check="torch.get_device_module(device).set_device(device.index)",
    ),
    "pinned": Gap(
        need="DDP's find_unused_parameters and FSDP's CPU offload need to allocate pinned memory",
        check='assert torch.empty(2, pin_memory=True).is_pinned(), "the memory is not pinned"',
        symptom=".is_pinned() INTERNAL ASSERT FAILED",
        cases="unused_parameters",
    ),
    "random": Gap(
        need="DTensor's random operators need to read and set a random state of a seed and an offset, in "
        "16 bytes",
        check="""
            module = torch.get_device_module(device)
            module.set_rng_state(state := module.get_rng_state())
            assert len(state) == 16, f"the state has {len(state)} bytes"
        """,
    ),
    "view_as_real": Gap(
        need="torch.distributed's calls on complex tensors need to view them as real ones",
        check="""
            tensor = torch.zeros(1, dtype=torch.complex64).to(device)
            torch.view_as_real(tensor).copy_(torch.ones(1, 2))
            assert tensor.cpu().item() == 1 + 1j, "view_as_real gave a copy"
        """,
        cases="complex64 or complex128 or program",
        repair="torch.view_as_real = lambda tensor: tensor.unsqueeze(-1).view(tensor.dtype.to_real())",
    ),
    "negated_view": Gap(
        need="A collective on x.conj().imag needs to copy from and to a lazily negated view",
        check="""
            view = torch._neg_view(torch.ones(2).to(device))
            assert view.cpu().tolist() == [-1, -1]
            assert view.copy_(torch.full([2], 3.0).to(device)).cpu().tolist() == [3, 3]
            assert view.copy_(torch.full([2], 4.0)).cpu().tolist() == [4, 4]
        """,
        cases="negative_bit",
    ),
}


def check(name: str, device: torch.device) -> str:
    """Return the exception that shows the gap, or nothing if the device has none."""
    try:
        exec(GAPS[name].script(device), {})
    except Exception as error:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    return ""


def repair(name: str) -> None:
    exec(f"import torch\n{GAPS[name].repair}", {})

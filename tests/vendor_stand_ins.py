"""Installs stand-ins for vendors' packages that can't be installed, or that need hardware."""

import shutil
import sys
from importlib.metadata import version
from pathlib import Path

TORCH = version("torch")
_SOURCES = Path(__file__).parent / "detection/stand_ins"
_DISTRIBUTIONS = {
    "gaudi": ["habana-torch-plugin"],
    "ascend": ["torch-npu"],
    "intel": ["intel-extension-for-pytorch", "oneccl-bind-pt"],
}


def install_stand_in(vendor, folder, built_for=TORCH, autoload=False):
    """Make ``folder`` a site that holds the vendor's packages, and return it."""
    shutil.copytree(_SOURCES / vendor, folder, dirs_exist_ok=True)
    if vendor == "gaudi":
        (folder / "habana_frameworks/torch/required_version.txt").write_text(built_for)
    entry_points = "[torch.backends]\nhabana = habana_frameworks:autoload" if autoload else ""
    for name in _DISTRIBUTIONS[vendor]:
        write_distribution(folder, name, "1.19.0" if vendor == "gaudi" else built_for, entry_points)
    return str(folder)


def write_distribution(folder, name, release="1.0", entry_points=""):
    info = folder / f"{name.replace('-', '_')}-{release}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    (info / "entry_points.txt").write_text(entry_points)


def use_site(site):
    sys.path.insert(0, site)


def pretend_gpus(device_type, count, *, backend_built=True, driver_works=True):
    """Make this process's torch report a GPU build. Returns the list of indices given to ``set_device``."""
    import torch
    import torch.distributed as dist

    module, selected = getattr(torch, device_type), []
    setattr(torch.version, device_type, "1.0")
    module.device_count = lambda: count
    module.is_available = lambda: count > 0 and driver_works
    module.set_device = selected.append
    setattr(
        dist, "is_nccl_available" if device_type == "cuda" else "is_xccl_available", lambda: backend_built
    )
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(device_type)
    return selected

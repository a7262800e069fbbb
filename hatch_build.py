"""Puts shm's library in the wheel, or beside its sources for an editable install."""

import runpy
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
SHM = runpy.run_path(str(ROOT / "plugins/accel_shm/build.py"))
# By default zig would use every instruction of the processor that it runs on.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-w"]


class ShmLibrary(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if sys.platform != "linux" or SHM["system_compiler"]() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        library = SHM["build"](SHM["system_compiler"]() or ZIG, ROOT / "accel_plugins/include")
        if version != "editable":
            build_data["force_include"][str(library)] = f"accel_shm/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

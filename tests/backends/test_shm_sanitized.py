"""shm's C++ by itself, with warnings as errors: under the sanitizers, and on an emulated ARM."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import accel_shm
from accel_plugins.loading.compiler import INCLUDE
from accel_shm.segment import Layout

pytestmark = pytest.mark.slow
ARM, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def stress(folder, compiler, emulator=(), ways=(False, True)):
    includes = [f"-I{each}" for each in (INCLUDE, Path(accel_shm.__file__).with_name("csrc"))]
    flags = ["-std=c++20", "-O1", "-fopenmp-simd", "-pthread", "-Wall", "-Werror", *includes]
    source, program = Path(__file__).with_name("shm_stress.cpp"), folder / "stress"
    subprocess.run([*compiler, *flags, source, "-o", program], check=True, timeout=250)
    for size, channel in [(2, "collectives"), (3, "collectives"), (5, "collectives"), (5, "p2p")]:
        with_slots = Layout.of(SimpleNamespace(size=size, channel="collectives"))
        own = Layout.of(SimpleNamespace(size=size, channel=channel))
        nbytes = own.nbytes + 2 * size * (with_slots.slot_bytes - own.slot_bytes)
        for reads_directly in ways:
            numbers = size, 15, reads_directly, nbytes, with_slots.slot_bytes, own.has_spares
            subprocess.run([*emulator, program, *(f"{each:d}" for each in numbers)], check=True, timeout=100)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_under_a_sanitizer(sanitizer, tmp_path):
    # Older sanitizers can't start under a newer kernel's random addresses.
    stress(tmp_path, ["c++", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"], ["setarch", "-R"])


@pytest.mark.skipif(not (shutil.which(ARM) and shutil.which(EMULATOR)), reason=f"needs {ARM} and {EMULATOR}")
def test_on_arm(tmp_path):
    stress(tmp_path, [ARM, "-static"], [EMULATOR], ways=[False])  # qemu has no process_vm_readv

"""Machines made of a fake nvidia-smi and a fake CuPy, which the doctor's child processes find before any real ones."""

import functools
import importlib.metadata
import os

import pytest

# It knows no newer fields unless it is given them, as an old nvidia-smi does not.
NVIDIA_SMI = """#!/bin/sh
case "$1" in *compute_cap*) newer="{newer}"; [ -n "$newer" ] || {{ echo 'Field is not valid'; exit 2; }};; esac
for card in {cards}; do echo "Card $card, {driver}, 8192, 8000$newer"; done
"""
CUPY = """
import os, sys, types
names = {names!r}
def count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    {on_count}
    return len(names)
runtime = types.SimpleNamespace(
    getDeviceCount=count,
    getDeviceProperties=lambda gpu: {{"name": names[gpu].encode()}},
    driverGetVersion=lambda: 0,
    runtimeGetVersion=lambda: 12080,
)
cuda = types.SimpleNamespace(runtime=runtime)
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def nvidia_smi(self, driver="570.86", cards="A", newer=", 8.6, 16, 16, [N/A]", script=None):
        program = self.folder / "nvidia-smi"
        program.write_text(f"#!/bin/sh\n{script}\n" if script else NVIDIA_SMI.format(**locals()))
        program.chmod(0o755)

    def cupy(self, *packages, names=("Card A",), on_count="pass", on_import=""):
        (self.folder / "cupy.py").write_text(CUPY.format(names=names, on_count=on_count) + on_import)
        for package in packages:
            metadata = self.folder / f"{package.replace('-', '_')}-14.0.0.dist-info" / "METADATA"
            metadata.parent.mkdir()
            metadata.write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 14.0.0\n")

    def card_on_bus(self):
        device = self.folder / "pci" / "0000:01:00.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text("0x030200\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """At first it has no card, no driver and no CuPy."""
    if os.name != "posix":
        pytest.skip("the fake nvidia-smi is a shell script")
    folder = tmp_path / "machine"
    folder.mkdir()
    (folder / "cupy.py").write_text("raise ModuleNotFoundError(\"No module named 'cupy'\", name='cupy')")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("oocgbm.doctor.installation._PCI_DEVICES", folder / "pci")
    only_fakes = functools.partial(importlib.metadata.distributions, path=[str(folder)])
    monkeypatch.setattr(importlib.metadata, "distributions", only_fakes)
    return Machine(folder)

"""Lists the OpenCL devices and runs the self-test on them, in a child process, since a driver may crash or hang."""

import importlib.util
from collections.abc import Iterator

from oocgbm.doctor.child import Facts, Probe
from oocgbm.doctor.diagnosis import Finding
from oocgbm.params import Params
from oocgbm_kernels import DeviceError
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.opencl.discovery import list_devices, may_have_gpu, pick_device
from oocgbm_kernels.opencl.self_test import self_test

DRIVER_REMEDY = "update that device's driver, or use another device or device_type=cpu"


def examine_opencl(params: Params) -> tuple[list[Facts], list[Finding]]:
    """Return facts on each OpenCL device, and any problems. "is_chosen" marks the sound one that `params` pick.

    Unless `device_type=opencl`, this looks only where there may be a GPU, and a problem is no fault.
    """
    is_wanted = params.device_type == "opencl"
    if not is_wanted and not (params.device_type != "cpu" and importlib.util.find_spec("pyopencl") and may_have_gpu()):
        return [], []
    probe = Probe(f"{__name__}:probe_opencl", [is_wanted, params.gpu_platform_id, params.gpu_device_id[0]])
    facts, failure = probe.finish("Checking OpenCL", params.watchdog_timeout or None)
    devices = facts.get("devices", [])
    problems = [(device["failure"], DRIVER_REMEDY) for device in devices if device.get("failure")]
    problems += [(f"OpenCL does not work: {failure}", DRIVER_REMEDY)] if failure else []
    problems += [(f"device_type=opencl has no device: {facts['absence']}", "")] if "absence" in facts else []
    return devices, [Finding("fault" if is_wanted else "advice", f"{text}.", remedy) for text, remedy in problems]


def probe_opencl(is_wanted: bool, platform_id: int, device_id: int) -> Iterator[Facts]:
    """Yield "devices" as each is tested. If a device `is_wanted` and there is none, yield why as "absence"."""
    yield {"step": "loading PyOpenCL and the drivers"}
    found, chosen = [], None
    try:
        found = list_devices()
        chosen = pick_device([one for one in found if is_wanted or one.is_gpu], platform_id, device_id)
    except DeviceError as error:
        yield {"absence": str(error)} if is_wanted else {}
    devices: list[Facts] = [
        {"id": f"{one.platform_id}:{one.device_id}", "name": one.name, "is_gpu": one.is_gpu} for one in found
    ]
    for one, facts in zip(found, devices, strict=True):
        yield {"step": f"testing {one}", "devices": devices}
        try:
            self_test(device := OpenClDevice(one))
            facts |= {"failure": "", "is_chosen": one is chosen, "has_float64": device.launcher.limits.has_float64}
        except DeviceError as error:
            facts["failure"] = str(error)
    yield {"devices": devices}

import numpy as np
import pytest

from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.records import Quantising


def quantised(device, values, rule, numbers=0):
    values = np.array(values, np.float32)
    numbers, target = numbers if isinstance(numbers, int) else device.put(numbers), device.empty(values.shape, "f4")
    device.kernels.quantise(device.put(values), numbers, rule, target)
    return device.get(target)


def test_values_go_to_the_nearest_level_and_only_dropped_rows_have_a_negative_zero(device):
    values = [[-3, 8], [0.74, 0.9], [0.75, 1], [-0.76, 5.1], [2.3, -0.5], [-0.1, -3.1], [0, -0.0]]
    expected = np.array([[-2, 4], [0, 0], [1, 1], [-1, 3], [2, 0], [0, -2], [0, -0.0]], np.float32)
    assert quantised(device, values, Quantising((3, 8), (2, 4), 0)).tobytes() == expected.tobytes()


def test_stochastic_rounding_is_right_on_average_and_independent_for_gradient_and_hessian(device):
    found = quantised(device, [[-0.3, 2.6]] * 40_000, Quantising((2, 4), (2, 4), 77))
    assert [np.unique(column).tolist() for column in found.T] == [[-1, 0], [2, 3]]
    assert found.mean(axis=0) == pytest.approx([-0.3, 2.6], abs=0.01)
    assert abs(np.corrcoef(found.T)[0, 1]) < 0.02


@pytest.mark.parametrize("bins", [4, 127, 1 << 15])
def test_a_row_is_rounded_alike_on_every_device_and_in_any_place(device, bins):
    random = np.random.default_rng(bins)
    values = (random.normal(size=(5000, 2)) * [1e-20, 1e20]).astype(np.float32)
    rule = Quantising(tuple(np.abs(values).max(axis=0).tolist()), (bins // 2, bins), 2**63 + 9)
    expected, order = quantised(CpuDevice(), values, rule, 2**40), random.permutation(5000)
    assert np.abs(expected).max(axis=0).tolist() == [bins // 2, bins]
    assert quantised(device, values[order], rule, 2**40 + order).tobytes() == expected[order].tobytes()

"""LightGBM's random generator, for the few draws that must equal LightGBM's. It is linear congruential, modulo 2^32."""

from collections.abc import Iterator

import numpy as np

MULTIPLIER, INCREMENT = 214013, 2531011


def short_draws(seed: int) -> Iterator[int]:
    """Yield, without end, the 15-bit random integers that LightGBM's generator gives from `seed`."""
    while True:
        seed = (MULTIPLIER * seed + INCREMENT) % 2**32
        yield seed >> 16 & 32767


def state_after(seed: int, steps: int) -> int:
    """Return the generator's state `steps` draws after `seed`. It uses a closed formula, so it does not loop."""
    power = pow(MULTIPLIER, steps, (MULTIPLIER - 1) << 32)
    return (power * seed + INCREMENT * ((power - 1) // (MULTIPLIER - 1))) % 2**32


def states_after(seeds: np.ndarray | int, steps: np.ndarray) -> np.ndarray:
    """Return `state_after` for arrays, as uint32. It takes a sweep for each bit of the largest of `steps`."""
    states, factor, offset = (np.broadcast_to(seeds, steps.shape) % 2**32).astype(np.uint32), MULTIPLIER, INCREMENT
    for bit in range(min(int(steps.max(initial=0)).bit_length(), 32)):
        states = np.where(steps >> bit & 1, np.uint32(factor) * states + np.uint32(offset), states)
        factor, offset = factor * factor % 2**32, (factor + 1) * offset % 2**32
    return states

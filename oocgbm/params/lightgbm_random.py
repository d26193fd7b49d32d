"""LightGBM's random generator, for the few draws that must equal LightGBM's. It is linear congruential, modulo 2^32."""

from collections.abc import Iterator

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

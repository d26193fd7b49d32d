"""LightGBM's random generator, for the few draws that repeat its own. It is linear congruential, modulo 2^32."""

from collections.abc import Iterator

MULTIPLIER, INCREMENT = 214013, 2531011


def short_draws(seed: int) -> Iterator[int]:
    """Of 15 bits each."""
    while True:
        seed = (MULTIPLIER * seed + INCREMENT) % 2**32
        yield seed >> 16 & 32767


def state_after(seed: int, steps: int) -> int:
    """The generator's steps add up to a geometric series, so it can jump."""
    power = pow(MULTIPLIER, steps, (MULTIPLIER - 1) << 32)
    return (power * seed + INCREMENT * ((power - 1) // (MULTIPLIER - 1))) % 2**32

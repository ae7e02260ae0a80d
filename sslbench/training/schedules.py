"""The schedule shared by learning rates and teacher momenta."""

import math


def warmup_cosine(
    step: int, steps: int, base: float, final: float, warmup_steps: int = 0, start: float = 0.0
) -> float:
    """Rise linearly from ``start`` to ``base`` in the warm-up, then go to ``final`` on a cosine."""
    if step < warmup_steps:
        return start + (base - start) * step / max(warmup_steps - 1, 1)
    angle = math.pi * (step - warmup_steps) / (steps - warmup_steps)
    return final + (base - final) * (1 + math.cos(angle)) / 2

"""Arithmetic that several layers share."""


def even_split(total: int, parts: int) -> list[int]:
    """`parts` sizes that add up to `total` and differ by at most 1, the larger ones first."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)

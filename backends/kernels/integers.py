"""Integer arithmetic for launch parameters."""


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return multiple * ceil_divide(value, multiple)


def next_power_of_2(value: int) -> int:
    """The least power of 2 that is at least `value`."""
    return 1 << (value - 1).bit_length()

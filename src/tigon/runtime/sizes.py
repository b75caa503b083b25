"""Integer arithmetic for launch settings. Triton's own helpers cost microseconds a call."""

from tigon.runtime.device import Limits


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def row_tile(width: int, elements: int, widest: int) -> tuple[int, int]:
    """Rows and columns of a tile of about `elements` that spans as much of a row as `widest` allows.

    It does not depend on the number of rows, so a new token count compiles nothing.
    """
    columns = min(power_of_two_above(width), widest)
    return max(elements // columns, 1), columns


def warps_for(elements: int, per_thread: int, limits: Limits) -> int:
    """The number of warps at which each thread holds about `per_thread` of a tile's elements."""
    threads = min(elements // per_thread, limits.max_threads)
    return max(threads // limits.warp_size, 1)


def warps_to_reduce(elements: int, limits: Limits) -> int:
    """The warps for a tile that is loaded, reduced and stored once. In a large tile each thread holds more."""
    return warps_for(elements, 16 if elements <= 2048 else 32, limits)


def recurring(tokens: int) -> int:
    """Rounds a token count up by at most 3%, so that a run meets few distinct counts.

    A new count costs the host milliseconds, mostly in cuBLAS.
    """
    return tokens if tokens < 512 else round_up(tokens, 1 << (tokens.bit_length() - 6))

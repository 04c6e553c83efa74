"""Limits on whatever sizes memory or code. They lie far above real use, and turn a hang into an error."""

from numbers import Integral

from gradtx.core.messages import brief, shortened

MOST_STAGES = 10_000  # In a chain, counting each branch of a partition and each further rule of a stage as one too.
MOST_NESTED_PARTITIONS = 32
MOST_NAMES = 1_000  # That one rule offers, reports or takes.
MOST_VALUES = 1_000  # Of one hyperparameter, or pieces of one schedule.
MOST_WINDOW = 1_000_000
MOST_BLOCK = 16_384  # Elements in a codec's block. Kernels keep one on the stack, or in registers.
MOST_ITERATIONS = 1_000
MOST_FACTOR_SIZE = 100_000  # The side of a preconditioner, which then takes 40 GB.
MOST_FUSED_OPERATIONS = 10_000  # Of one rule. One with more runs through torch, since it would take minutes to build.
MOST_NODES = 100_000  # For one parameter, in the whole chain. With more, the step is interpreted.
MOST_CONFIG_VALUES, MOST_CONFIG_DEPTH = 200_000, 150
MOST_STEPS = 10**15  # Counts are exact in float64 up to here.


def check_limit(name: str, value: int, most: int) -> None:
    if value > most:
        found = shortened(f"{value:,}", 40)
        raise ValueError(f"{name} must be at most {most:,}, which is gradtx's limit, but is {found}.")


def check_count(name: str, value: object, least: int, most: int = MOST_STEPS) -> None:
    """Refuse a setting that is not a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {brief(value)}.")
    check_limit(name, int(value), most)

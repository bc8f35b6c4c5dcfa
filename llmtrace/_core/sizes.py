"""Coarse classes of prompt size, for metric labels."""

from bisect import bisect_right

SIZE_CLASSES = ("small", "medium", "large", "huge")
# In request bytes: about 1,000, 8,000 and 64,000 tokens.
SIZE_BOUNDS = (4_000, 32_000, 256_000)
# The request size that stands for each class.
TYPICAL_SIZES = dict(zip(SIZE_CLASSES, (1_000, 12_000, 90_000, 500_000), strict=True))


def size_class(size: int) -> str:
    return SIZE_CLASSES[bisect_right(SIZE_BOUNDS, size)]

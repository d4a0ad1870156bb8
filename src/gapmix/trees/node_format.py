"""The packed format of a tree node.

A node is two int64 words. The second, the *header*, is ``left_child << 32 | feature << 4 | flags``. `left_child` is
relative to the root of the tree, and the right child is ``left_child + 1``. The first, the *payload*, depends on the
flags:

- none, or `MISSING_RIGHT`: the bits of a float64 threshold. Larger values go right.
- `CATEGORY_MASK`: one bit for each level code that goes right.
- `CATEGORY_LIST`: ``start << 20 | count``, the range in `category_lists` of the sorted level codes that go right.
- `LEAF`: a row index into `leaf_values`, or ``-1 - class_index`` for a leaf that contains a single class.

Model files store nodes in this format, so these values never change. Kernels can therefore import them, although
Numba's cache does not track this file.
"""

LEAF = 1
MISSING_RIGHT = 2
CATEGORY_MASK = 4
CATEGORY_LIST = 8

CHILD_SHIFT = 32
FEATURE_SHIFT = 4
LOW_WORD = 0xFFFFFFFF
LIST_START_SHIFT = 20
LIST_COUNT_MASK = 0xFFFFF
MAX_MASK_LEVELS = 62  # features with more levels use CATEGORY_LIST

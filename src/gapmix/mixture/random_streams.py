"""Keys of the independent random streams that a mixture fit derives from one seed.

The values are passed to `make_rng`, so changing one changes seeded results.
"""

INIT_SUBSAMPLE_STREAM = 0
FIRST_INIT_METHOD_STREAM = 1  # the three initialization methods use streams 1 to 3
NEIGHBOR_STREAM = 4
BOOTSTRAP_STREAM = 5
SELECTION_SUBSAMPLE_STREAM = 6
SEARCH_SUBSAMPLE_STREAM = 9

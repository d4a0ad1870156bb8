"""Read result frames, whether pandas or Polars, as plain Python rows."""

import math
from typing import Any

lazy import polars as pl

from gapmix.utils.typing import Frame

type FrameRow = dict[str, Any]


def list_frame_rows(frame: Frame) -> list[FrameRow]:
    """Return the rows of `frame` as dicts, with None in place of NaN."""
    rows = frame.to_dicts() if isinstance(frame, pl.DataFrame) else frame.to_dict("records")
    return [
        {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
        for row in rows
    ]

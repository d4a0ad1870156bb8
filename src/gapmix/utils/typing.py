"""Type aliases that several packages share. They are evaluated lazily, so they import no library."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy from scipy import sparse

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type Array = NDArray[Any]

type ColumnName = Hashable
type Frame = pl.DataFrame | pd.DataFrame
type VectorLike = ArrayLike | pl.Series | pd.Series | Sequence[object]
type TableLike = Frame | pl.LazyFrame | pa.Table | sparse.sparray | Array | Mapping[Any, object] | Sequence[object]
type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None

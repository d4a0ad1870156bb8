"""An on-disk cache of compiled kernels that tolerates failed writes, corrupt files and concurrent processes."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


class _SelfDescribingCacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """One file per specialization, which holds the Numba version, source stamp and key that it was compiled for.

    Numba's own format writes an index before the numbered data file that the index refers to. After a failed write, or
    a race between two processes, that index refers to machine code for other source code or another signature.
    """

    def __init__(self, cache_path: str, filename_base: str, source_stamp: object) -> None:
        super().__init__(cache_path, filename_base, source_stamp)
        self._filename_base = filename_base

    def _get_file_name(self, key: object) -> str:
        return f"{self._filename_base}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def save(self, key: object, data: object) -> None:
        # The payload is pickled separately, because that of another Numba version must not be unpickled.
        self._save_data(self._get_file_name(key), (self._version, self._source_stamp, self._dump((key, data))))

    def load(self, key: object) -> object | None:
        version, source_stamp, payload = self._load_data(self._get_file_name(key))
        if (version, source_stamp) != (self._version, self._source_stamp):
            return None
        stored_key, data = pickle.loads(payload)
        return data if stored_key == key else None


class KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of one kernel. An unreadable entry is recompiled, and an unwritable one is skipped."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _SelfDescribingCacheFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, sig: object, target_context: Any) -> object | None:
        # Numba's own method first imports the whole compiler, which takes 0.2 s. Compiled code needs only the runtime.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # the file may be absent, and unpickling a corrupt one can raise any exception
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)

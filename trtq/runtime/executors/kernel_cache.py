"""TensorRT-RTX's runtime cache, which keeps the kernels that it compiles from one run to the next.

It only saves time, so a file that is missing, stale or unwritable is never an error.
"""

from contextlib import suppress
from typing import Any

from trtq.util.cache import cache_folder, key_of, replace

_STAGE, _FILE = "runtime", "kernels"


class KernelCache:
    """The compiled kernels of one rank's engines, on one card, with one version of the library."""

    def __init__(self, engine: Any, *identity: object) -> None:
        self._key = key_of(*identity)
        self._engine, self._config = engine, engine.create_runtime_config()  # they outlive it
        self._cache, self._saved = self._config.create_runtime_cache(), b""
        with suppress(OSError):
            self._saved = (cache_folder() / _STAGE / self._key / _FILE).read_bytes()
        if self._cache and self._saved:
            self._cache.deserialize(self._saved)  # it refuses what is damaged or does not fit here

    def attach(self, config: Any) -> None:
        if self._cache:
            config.set_runtime_cache(self._cache)

    def save(self) -> None:
        memory = self._cache.serialize() if self._cache else None
        if memory is not None and (data := bytes(memory)) != self._saved:
            with suppress(OSError):
                replace(_STAGE, self._key, lambda folder: (folder / _FILE).write_bytes(data))
                self._saved = data

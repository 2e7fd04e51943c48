"""A cache for keys that may never stop coming, as when each batch has another size."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """A dict that forgets everything once it is full. Unlike an LRU cache, it adds no work to a hit."""

    limit = 256

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self.limit:
            self.clear()
        super().__setitem__(key, value)

"""Which pages and state slots belong to which sequence. It holds no tensors."""

from dataclasses import dataclass

from trtq.core.contract import RESERVED, Contract, Pool
from trtq.errors import TrtqError


@dataclass(eq=False)
class Lease:
    """One sequence's share of the pools, and how far it has got."""

    capacity: int  # tokens
    entries: dict[str, list[int]]  # by table: its pages in order, or its one slot
    position: int = 0


class Allocator:
    def __init__(self, contract: Contract, sizes: dict[str, int]) -> None:
        self.contract, self.sizes = contract, sizes
        self.tables: dict[str, Pool] = {pool.table: pool for pool in contract.pools}
        # The entry that was freed last is taken first, so an idle pool's memory is never touched.
        self._free = {t: list(range(RESERVED + n - 1, RESERVED - 1, -1)) for t, n in sizes.items()}
        short = [n for t, n in sizes.items() if n < self._needs(contract.max_seq_len)[t]]
        self.longest = min(short) * contract.page_size if short else contract.max_seq_len

    def _needs(self, tokens: int) -> dict[str, int]:
        return {table: self.contract.entries(pool, tokens) for table, pool in self.tables.items()}

    def in_use(self) -> dict[str, int]:
        return {table: size - len(self._free[table]) for table, size in self.sizes.items()}

    def has_room(self, tokens: int) -> bool:
        return all(count <= len(self._free[table]) for table, count in self._needs(tokens).items())

    def reserve(self, tokens: int) -> Lease:
        """Take all that a sequence of this length will need, so that it cannot run out later."""
        if not self.has_room(tokens):
            raise TrtqError("The caches are full. Let a running request finish first.")
        needs = self._needs(tokens)
        return Lease(tokens, {t: [self._free[t].pop() for _ in range(n)] for t, n in needs.items()})

    def release(self, lease: Lease) -> None:
        while lease.entries:
            table, entries = lease.entries.popitem()
            self._free[table] += reversed(entries)

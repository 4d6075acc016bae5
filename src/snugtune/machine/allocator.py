"""A model of PyTorch's CUDA caching allocator, after c10/cuda/CUDACachingAllocator.cpp."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MIB = 2**20
# What CUDA holds outside the allocator: a fresh context, and the same once kernels and cuBLAS are loaded.
CUDA_CONTEXT_AT_START, CUDA_CONTEXT = 250 * MIB, 550 * MIB


@dataclass(eq=False, slots=True)
class _Block:
    address: int
    size: int
    is_small: bool
    is_free: bool = False
    before: "_Block | None" = None
    after: "_Block | None" = None


def reserved_bytes(events: Iterable[tuple[int, int]], peak_tensor_bytes: int, expands: bool = False) -> int:
    """How much the allocator must reserve. An event is a tensor's number with its size, or with 0 or less when freed.

    Like the real one at its limit, it gives wholly free segments back before it asks for more.
    """
    allocator = (_Expanding if expands else _Allocator)(peak_tensor_bytes)
    blocks: dict[int, _Block] = {}
    for number, size in events:
        if size > 0:
            blocks[number] = allocator.allocate(size)
        else:
            allocator.free(blocks.pop(number))
    return allocator.limit


def rounding_factor(sizes: Sequence[int]) -> float:
    """What it reserves for tensors that all stay, as a multiple of their bytes."""
    total = sum(sizes)
    return reserved_bytes((each for each in enumerate(sizes) if each[1]), total) / total if total else 1.0


class _Allocator:
    # Less of a large block is not split off.
    least_spare = MIB + 1

    def __init__(self, limit: int) -> None:
        self.limit, self._reserved, self._next_address = limit, 0, 0
        self._pools: dict[bool, list[tuple[int, int, _Block]]] = {True: [], False: []}

    def allocate(self, size: int) -> _Block:
        size = -(-size // 512) * 512
        pool = self._pools[size <= MIB]
        best_fit = bisect.bisect_left(pool, (size,))
        block = pool.pop(best_fit)[2] if best_fit < len(pool) else self._new_segment(size)
        block.is_free = False
        spare = block.size - size
        if spare >= 512 if block.is_small else spare >= self.least_spare:
            rest = _Block(block.address + size, spare, block.is_small, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(pool, (spare, rest.address, rest))
        return block

    def free(self, block: _Block) -> None:
        if block.after and block.after.is_free:
            self._unpool(block.after)
            _absorb_next(block)
        if block.before and block.before.is_free:
            block = block.before
            self._unpool(block)
            _absorb_next(block)
        self._pool(block)

    def _new_segment(self, size: int) -> _Block:
        length = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
        if self._reserved + length > self.limit:
            for block in [block for pool in self._pools.values() for _, _, block in pool]:
                if not block.before and not block.after:
                    self._unpool(block)
                    self._reserved -= block.size
        self._reserved += length
        self.limit = max(self.limit, self._reserved)
        self._next_address += length
        return _Block(self._next_address - length, length, size <= MIB)

    def _pool(self, block: _Block) -> None:
        block.is_free = True
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _unpool(self, block: _Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect.bisect_left(pool, (block.size, block.address))]


class _Expanding(_Allocator):
    """With expandable segments: each pool is one endless range, and its pages are mapped as far as they are used.

    The real one can also unmap free pages at its limit. That stalls the card, so no plan counts on it.
    """

    least_spare = 512

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._mapped = {True: 0, False: 0}
        for is_small in self._pools:
            self._pool(_Block(0, 2**62, is_small))

    def allocate(self, size: int) -> _Block:
        block = super().allocate(size)
        page = 2 * MIB if block.is_small else 20 * MIB
        if (end := block.address + block.size) > self._mapped[block.is_small]:
            self._mapped[block.is_small] = -(-end // page) * page
            self.limit = max(self.limit, sum(self._mapped.values()))
        return block


def _absorb_next(block: _Block) -> None:
    assert block.after is not None
    block.size, block.after = block.size + block.after.size, block.after.after
    if block.after:
        block.after.before = block

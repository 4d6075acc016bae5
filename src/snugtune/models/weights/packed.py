"""Matrices that a model's files hold quantized: by bitsandbytes, in FP8 or in MXFP4."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugtune.models.weights.checkpoint import Checkpoint, Entry
from snugtune.ops.formats import Format, Fp8, Int8, Mxfp4, Nf4, Shape
from snugtune.spec.errors import InputError

_STATES = {codes: f".quant_state.bitsandbytes__{codes}" for codes in ("nf4", "fp4")}
_BLOCKS = "_blocks"
# What lies beside a quantized weight: the end of its name, and what the weight's name has there.
_SCALES = {
    **dict.fromkeys((*_STATES.values(), ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"), ""),
    **dict.fromkeys(("_scale_inv", "_activation_scale"), ""),
    **dict.fromkeys((".SCB", ".weight_format", ".activation_scale"), ".weight"),
    "_scales": _BLOCKS,
}


@dataclass(frozen=True)
class Packed:
    name: str
    format: Format
    shape: Shape
    _read: Callable[[], list[Tensor]]

    def parts(self) -> list[Tensor]:
        values, shapes = self._read(), [shape for shape, _ in self.format.parts(self.shape)]
        if [value.numel() for value in values] != list(map(math.prod, shapes)):
            raise not_as_configured(self.name)
        return [value.view(shape) for value, shape in zip(values, shapes, strict=True)]

    def widened(self) -> Tensor:
        """In fp32, and turned as transformers turns it."""
        weight = self.format.decode(self.parts(), self.shape, torch.float32)
        return weight.t() if isinstance(self.format, Mxfp4) else weight


def packed_at(checkpoint: Checkpoint, entry: Entry, expert: int = 0) -> Packed | None:
    """The entry's matrix, or in a stack that of one expert. None unless it is quantized."""
    name, entries = entry.name, checkpoint.entries
    for codes, ending in _STATES.items():
        if name + ending in entries:
            return _from_4bit(checkpoint, entry, codes)
    if entry.dtype == torch.int8 and name.endswith("weight"):
        if (maxima := entries.get(name.removesuffix("weight") + "SCB")) is None:
            raise not_as_configured(name)
        return Packed(name, Int8(), entry.shape, lambda: [checkpoint.read(entry), checkpoint.read(maxima)])
    if entry.dtype == torch.float8_e4m3fn:
        return _from_fp8(checkpoint, entry, expert)
    if weight_name(checkpoint, name) != name:
        both = entry, entries[name.removesuffix(_BLOCKS) + "_scales"]
        if len(entry.shape) != 4 or both[1].shape != entry.shape[:3]:
            raise not_as_configured(name)
        shape = entry.shape[1], 2 * entry.shape[2] * entry.shape[3]
        return Packed(
            name, Mxfp4(), shape, lambda: [*map(partial(checkpoint.read_one, expert), both), Mxfp4.pairs()]
        )
    return None


def weight_name(checkpoint: Checkpoint, name: str) -> str:
    """That of the weight that an entry holds. MXFP4 alone has another for it."""
    stem = name.removesuffix(_BLOCKS)
    return stem if f"{stem}_scales" in checkpoint.entries else name


def is_scale(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a tensor only serves to widen a quantized weight."""
    entries = checkpoint.entries
    weights = (name.removesuffix(ending) + own for ending, own in _SCALES.items() if name.endswith(ending))
    return any(
        each in entries
        and (entries[each].dtype.itemsize == 1 or any(each + s in entries for s in _STATES.values()))
        for each in weights
    )


def not_as_configured(name: str) -> InputError:
    return InputError(f"{name} is not quantized as its config says.", "Give the original model.")


def _from_4bit(checkpoint: Checkpoint, entry: Entry, codes: str) -> Packed:
    def beside(*endings: str) -> list[Tensor]:
        found = filter(None, (checkpoint.entries.get(entry.name + ending) for ending in endings))
        return list(map(checkpoint.read, found))

    try:
        state = json.loads(beside(_STATES[codes])[0].numpy().tobytes())
        shape, offset = tuple(state["shape"]), state.get("nested_offset")
    except (ValueError, KeyError, TypeError) as error:
        raise not_as_configured(entry.name) from error

    def read() -> list[Tensor]:
        # `quant_storage` may have given the bytes any dtype.
        numbers = checkpoint.read(entry).view(-1).view(torch.uint8)
        scales = beside(".absmax", ".nested_absmax", ".nested_quant_map")
        return [numbers, *scales, *([] if offset is None else [torch.tensor(offset)])]

    return Packed(entry.name, Nf4(offset is not None, codes), shape, read)


def _from_fp8(checkpoint: Checkpoint, entry: Entry, expert: int) -> Packed:
    found, shape = checkpoint.entries.get(f"{entry.name}_scale_inv"), entry.shape[-2:]
    if found is None or len(entry.shape) not in (2, 3):
        raise not_as_configured(entry.name)
    is_stack = len(entry.shape) == 3
    by_expert = is_stack and found.shape[:1] == entry.shape[:1]
    own = found.shape[by_expert:]
    grid, block = (1, 1) if math.prod(own) == 1 else own, checkpoint.fp8_block
    if not block or grid != tuple(-(-side // size) for side, size in zip(shape, block, strict=True)):
        if len(grid) != 2 or shape[0] % grid[0] or shape[1] % grid[1]:
            raise not_as_configured(entry.name)
        block = shape[0] // grid[0], shape[1] // grid[1]
    sizes, format = block, Fp8(block)

    def read() -> list[Tensor]:
        numbers = checkpoint.read_one(expert, entry) if is_stack else checkpoint.read(entry)
        scales = checkpoint.read_one(expert, found) if by_expert else checkpoint.read(found)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        rows, columns = (
            torch.arange(0, side, step) // size
            for side, step, size in zip(shape, format.block_in(shape), sizes, strict=True)
        )
        return [numbers.view(torch.uint8), scales.view(grid)[rows[:, None], columns]]

    return Packed(entry.name, format, shape, read)

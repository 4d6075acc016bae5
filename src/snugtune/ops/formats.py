"""How a frozen weight is stored: as it is, quantized by bitsandbytes, or in a format that models are published in."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from snugtune.ops import traced_nf4
from snugtune.ops.device import Device
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.kernels.nf4 import BLOCK, SCALES_BLOCK, decode_nf4
from snugtune.spec.errors import import_extra

Shape = tuple[int, ...]
PartSpec = tuple[Shape, torch.dtype]

# Quantizing makes several fp32 copies of what it is given, so it is given this many numbers at a time.
QUANTIZE_PIECE = 2**21
_MX_BLOCK = 32


def bitsandbytes(purpose: str) -> ModuleType:
    return import_extra("bitsandbytes.functional", "quantize", purpose)


class Format(Protocol):
    def parts(self, shape: Shape) -> list[PartSpec]: ...

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        """A matrix, or several if `shape` and every part begin with their number."""


@dataclass(frozen=True)
class Plain:
    dtype: torch.dtype

    def parts(self, shape: Shape) -> list[PartSpec]:
        return [(shape, self.dtype)]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        return parts[0].to(dtype)


@dataclass(frozen=True)
class Nf4:
    """Four bits a number and a scale for each 64. With `double`, the scales are themselves 8 bits."""

    double: bool = True
    # bitsandbytes' FP4 differs only in what its sixteen codes mean.
    codes: str = "nf4"

    def _operations(self, tensor: Tensor) -> Any:
        if tensor.is_meta:
            return traced_nf4.OPERATIONS
        bitsandbytes(self.codes.upper())
        return torch.ops.bitsandbytes

    def parts(self, shape: Shape) -> list[PartSpec]:
        count = math.prod(shape)
        scales = -(-count // BLOCK)
        packed: PartSpec = ((-(-count // 2), 1), torch.uint8)
        if not self.double:
            return [packed, ((scales,), torch.float32)]
        outer_scales = -(-scales // SCALES_BLOCK)
        # The 8-bit scales, their own scales, the meaning of each 8-bit code, and the scales' mean.
        outer: list[PartSpec] = [((size,), torch.float32) for size in (outer_scales, 256, 1)]
        return [packed, ((scales,), torch.uint8), *outer]

    def encode(self, weight: Tensor, device: Device) -> list[Tensor]:
        """From a weight on the host to its parts."""
        quantize = self._operations(weight).quantize_4bit.default
        pieces = [
            quantize(piece.to(device.torch), BLOCK, self.codes, torch.uint8)
            for piece in weight.flatten().split(QUANTIZE_PIECE)
        ]
        packed, scales = (torch.cat(column) for column in zip(*pieces, strict=True))
        if not self.double:
            return [packed, scales]
        offset = scales.mean()
        small_scales, state = bitsandbytes("NF4").quantize_blockwise(scales - offset, blocksize=SCALES_BLOCK)
        return [packed, small_scales, state.absmax, state.code, offset]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        if len(shape) == 3:
            return self._decode_several(parts, shape, dtype)
        if KERNELS.kind == "triton" and self.double and self.codes == "nf4":
            return decode_nf4(parts, shape, dtype)
        packed, scales, *outer = parts
        if outer:
            scales = (
                self._operations(packed)
                .dequantize_blockwise.default(scales, outer[0], outer[1], SCALES_BLOCK, torch.float32)
                .add_(outer[2])
            )
        return self._dequantized(packed, scales, shape, dtype)

    def _decode_several(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        """As one tall matrix, where no block of numbers lies across two of them."""
        if math.prod(shape[1:]) % BLOCK:
            return torch.stack(
                [self.decode(list(each), shape[1:], dtype) for each in zip(*parts, strict=True)]
            )
        packed, scales, *outer = parts
        if outer:
            count = scales.shape[1]
            whole = functional.pad(scales, (0, -count % SCALES_BLOCK))
            widened = self._operations(packed).dequantize_blockwise.default(
                whole.flatten(), outer[0].flatten(), outer[1][0], SCALES_BLOCK, torch.float32
            )
            scales = widened.view(whole.shape)[:, :count] + outer[2]
        return self._dequantized(packed.view(-1, 1), scales.flatten(), shape, dtype)

    def _dequantized(self, packed: Tensor, scales: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
        # bitsandbytes' AVX-512 kernel takes the wrong scales unless every row begins a block.
        count = math.prod(shape)
        rows = (1, count) if count % BLOCK else (count // BLOCK, BLOCK)
        dequantize = self._operations(packed).dequantize_4bit.default
        return dequantize(packed, scales, BLOCK, self.codes, rows, dtype).view(shape)


@dataclass(frozen=True)
class Int8:
    """LLM.int8's weights, with a scale for each row. Products use the dequantized weight, so activations
    are never rounded and there are no outliers to treat apart."""

    def parts(self, shape: Shape) -> list[PartSpec]:
        return [(shape, torch.int8), (shape[:1], torch.float32)]

    def encode(self, weight: Tensor, device: Device) -> list[Tensor]:
        pieces = [
            bitsandbytes("int8").int8_vectorwise_quant(rows.to(device.torch, torch.float16))[:2]
            for rows in weight.split(max(1, QUANTIZE_PIECE // weight.shape[1]))
        ]
        return [torch.cat(column) for column in zip(*pieces, strict=True)]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        numbers, row_maxima = parts
        return numbers.to(dtype).mul_((row_maxima / 127).to(dtype)[..., None])


@dataclass(frozen=True)
class Fp8:
    """E4M3 numbers, held as bytes, with a scale for each block of rows and columns or one for all."""

    block: tuple[int, int] | None = None

    def block_in(self, shape: Shape) -> tuple[int, int]:
        """Where blocks do not divide a side, smaller ones that do repeat their scales."""
        rows, columns = map(math.gcd, self.block or shape[-2:], shape[-2:])
        return rows, columns

    def parts(self, shape: Shape) -> list[PartSpec]:
        rows, columns = self.block_in(shape)
        return [(shape, torch.uint8), ((shape[0] // rows, shape[1] // columns), torch.float32)]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        (numbers, scales), (rows, columns) = parts, self.block_in(shape)
        if numbers.device.type == "mps":
            # Apple's GPU has no such dtype.
            weight = torch.arange(256).byte().view(torch.float8_e4m3fn).to(dtype).to("mps")[numbers.int()]
        else:
            weight = numbers.view(torch.float8_e4m3fn).to(dtype)
        across = scales.shape[-1]
        weight.view(-1, rows, across, columns).mul_(scales.view(-1, 1, across, 1))
        return weight


@dataclass(frozen=True)
class Mxfp4:
    """E2M1 numbers, two to a byte with the first in its low half, and a power of two for each 32."""

    def parts(self, shape: Shape) -> list[PartSpec]:
        blocks = shape[0], shape[1] // _MX_BLOCK
        return [((*blocks, _MX_BLOCK // 2), torch.uint8), (blocks, torch.uint8), ((256, 2), torch.float32)]

    @staticmethod
    def pairs() -> Tensor:
        """The last part: the two numbers that each byte stands for."""
        numbers = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
        return torch.cartesian_prod(numbers, numbers).flip(1)

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        numbers, exponents, pairs = parts
        # A pair is looked up as one integer, since rows of two are slow to gather.
        table = pairs.view(-1, 2)[:256].to(dtype).view(torch.int32 if dtype.itemsize == 2 else torch.int64)
        weight = table.view(-1).index_select(0, numbers.flatten().int()).view(dtype).view(-1, _MX_BLOCK)
        return weight.mul_(exponents.view(-1, 1).float().sub_(127).exp2_()).view(shape)


@dataclass(frozen=True)
class Stacked:
    """Experts' matrices, each quantized by itself, or each in `pieces` runs of rows as gate and up are published."""

    format: Format
    pieces: int = 1

    def parts(self, shape: Shape) -> list[PartSpec]:
        count, rows, columns = shape
        specs = self.format.parts((rows // self.pieces, columns))
        return [((count, self.pieces, *part), dtype) for part, dtype in specs]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        parts = [part.flatten(0, len(shape) - 2) for part in parts]
        return self.format.decode(parts, (len(parts[0]), shape[-2] // self.pieces, shape[-1]), dtype).view(
            shape
        )

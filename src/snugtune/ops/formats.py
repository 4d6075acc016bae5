"""How a frozen weight is stored: as it is, or quantized by bitsandbytes."""

import math
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from snugtune.ops.device import Device
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.kernels.nf4 import decode_nf4
from snugtune.spec.errors import import_extra

Shape = tuple[int, ...]
PartSpec = tuple[Shape, torch.dtype]

# Quantizing makes several fp32 copies of what it is given, so it is given this many numbers at a time.
QUANTIZE_PIECE = 2**21
_NF4_BLOCK, _NF4_SCALES_BLOCK = 64, 256


def bitsandbytes(purpose: str) -> ModuleType:
    return import_extra("bitsandbytes.functional", "quantize", purpose)


class Format(Protocol):
    def parts(self, shape: Shape) -> list[PartSpec]: ...

    def encode(self, weight: Tensor) -> list[Tensor]:
        """From a weight on the host to its parts."""

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor: ...


class Plain:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def parts(self, shape: Shape) -> list[PartSpec]:
        return [(shape, self._dtype)]

    def encode(self, weight: Tensor) -> list[Tensor]:
        return [weight.to(self._dtype)]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        return parts[0].to(dtype)


class Nf4:
    """Four bits a number and a scale for each 64. With `double`, the scales are themselves 8 bits."""

    def __init__(self, device: Device, double: bool = True) -> None:
        self._functions = bitsandbytes("NF4")
        self._device, self.double = device, double

    def parts(self, shape: Shape) -> list[PartSpec]:
        count = math.prod(shape)
        scales = -(-count // _NF4_BLOCK)
        packed: PartSpec = ((-(-count // 2), 1), torch.uint8)
        if not self.double:
            return [packed, ((scales,), torch.float32)]
        outer_scales = -(-scales // _NF4_SCALES_BLOCK)
        # The 8-bit scales, their own scales, the meaning of each 8-bit code, and the scales' mean.
        outer: list[PartSpec] = [((size,), torch.float32) for size in (outer_scales, 256, 1)]
        return [packed, ((scales,), torch.uint8), *outer]

    def encode(self, weight: Tensor) -> list[Tensor]:
        quantize = torch.ops.bitsandbytes.quantize_4bit.default
        pieces = [
            quantize(piece.to(self._device.torch), _NF4_BLOCK, "nf4", torch.uint8)
            for piece in weight.flatten().split(QUANTIZE_PIECE)
        ]
        packed, scales = (torch.cat(column) for column in zip(*pieces, strict=True))
        if not self.double:
            return [packed, scales]
        offset = scales.mean()
        small_scales, state = self._functions.quantize_blockwise(scales - offset, blocksize=_NF4_SCALES_BLOCK)
        return [packed, small_scales, state.absmax, state.code, offset]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        if KERNELS.is_on and self.double:
            return decode_nf4(parts, shape, dtype)
        operations = torch.ops.bitsandbytes
        packed, scales, *outer = parts
        if outer:
            scales = operations.dequantize_blockwise.default(
                scales, outer[0], outer[1], _NF4_SCALES_BLOCK, torch.float32
            ).add_(outer[2])
        return operations.dequantize_4bit.default(packed, scales, _NF4_BLOCK, "nf4", shape, dtype)


class Int8:
    """LLM.int8's weights, with a scale for each row. Products use the dequantized weight, so activations
    are never rounded and there are no outliers to treat apart."""

    def __init__(self, device: Device) -> None:
        self._functions = bitsandbytes("int8")
        self._device = device

    def parts(self, shape: Shape) -> list[PartSpec]:
        return [(shape, torch.int8), (shape[:1], torch.float32)]

    def encode(self, weight: Tensor) -> list[Tensor]:
        pieces = [
            self._functions.int8_vectorwise_quant(rows.to(self._device.torch, torch.float16))[:2]
            for rows in weight.split(max(1, QUANTIZE_PIECE // weight.shape[1]))
        ]
        return [torch.cat(column) for column in zip(*pieces, strict=True)]

    def decode(self, parts: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
        numbers, row_maxima = parts
        return numbers.to(dtype).mul_((row_maxima / 127).to(dtype)[:, None])

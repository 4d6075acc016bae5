"""Which format each frozen weight gets, and its values in that format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizers_utils import should_convert_module

from snugtune.models.configs import fp8_block
from snugtune.models.source import ModelSource
from snugtune.models.weights.named import StoredWeights
from snugtune.models.weights.packed import not_as_configured
from snugtune.models.weights.stored import Stored
from snugtune.ops.device import Device
from snugtune.ops.formats import Format, Fp8, Int8, Mxfp4, Nf4, Plain, Shape, Stacked
from snugtune.spec.setup import Quantize


@dataclass(frozen=True)
class Frozen:
    """A linear layer's weight, or a stack of experts' weights, that is not kept as a parameter."""

    name: str
    # In the model, where its last two sides are (in, out) if it `is_transposed`.
    model_shape: Shape
    is_transposed: bool
    format: Format

    @property
    def is_turned(self) -> bool:
        """bitsandbytes and MXFP4 store every matrix as (out, in), GPT-2's and gpt-oss's too."""
        own = self.format.format if isinstance(self.format, Stacked) else self.format
        return self.is_transposed and not isinstance(own, Plain | Fp8)

    @property
    def shape(self) -> Shape:
        *count, rows, columns = self.model_shape
        return (*count, columns, rows) if self.is_turned else self.model_shape


class Quantizer:
    """A model that is published quantized stays as its files have it, layer by layer. A plan goes by its config."""

    def __init__(self, source: ModelSource, quantize: Quantize, stored: StoredWeights | None) -> None:
        self._source, self._quantize, self._stored = source, quantize, stored
        self.is_published = quantize != "none" and quantize == source.saved_quantization

    def frozen(self, name: str, shape: Shape, is_transposed: bool) -> Frozen | None:
        """None for a weight that is not quantized."""
        if self._quantize == "none":
            return None
        format: Format | None
        if self.is_published and self._stored is not None:
            format = _format_in_files(self._stored.get([name], None), is_stack=len(shape) == 3)
        else:
            own = self._configured(name, len(shape) == 3) if self.is_published else self._asked()
            format = Stacked(own) if own and len(shape) == 3 else own
        return None if format is None else Frozen(name, shape, is_transposed, format)

    def fill(self, frozen: Frozen, parts: Sequence[Tensor], device: Device) -> None:
        """`device` does the quantizing."""
        stored = self.stored(frozen)
        if len(frozen.shape) == 2:
            self.fill_matrix(frozen, stored, None, parts, device)
        for expert in range(frozen.shape[0]) if len(frozen.shape) == 3 else ():
            self.fill_matrix(frozen, stored, expert, [part[expert] for part in parts], device)

    def fill_matrix(
        self, frozen: Frozen, stored: Stored, expert: int | None, parts: Sequence[Tensor], device: Device
    ) -> None:
        for part, value in zip(parts, self._values(frozen, stored, expert, device), strict=True):
            part.copy_(value.view(part.shape))

    def decoded(self, frozen: Frozen, stored: Stored, expert: int | None = None) -> Tensor:
        """The matrix that training saw, in fp32 and turned as the model has it."""
        shape = frozen.shape[-2:]
        specs = frozen.format.parts(frozen.shape)
        values = zip(self._values(frozen, stored, expert, Device("cpu")), specs, strict=True)
        parts = [value.view(part[expert is not None :]) for value, (part, _) in values]
        weight = frozen.format.decode(parts, shape, torch.float32)
        return weight.t() if frozen.is_turned else weight

    def stored(self, frozen: Frozen) -> Stored:
        assert self._stored is not None
        found = self._stored.get([frozen.name], None)
        is_as_packed = found.packed is not None and found.shape == frozen.shape
        return found if is_as_packed else self._stored.get([frozen.name], frozen.model_shape)

    def _values(self, frozen: Frozen, stored: Stored, expert: int | None, device: Device) -> list[Tensor]:
        if self.is_published:
            matrices = [stored] if expert is None else stored.matrices(expert)
            runs = [each.packed.parts() for each in matrices if each.packed]
            return runs[0] if len(runs) == 1 else [torch.stack(each) for each in zip(*runs, strict=True)]
        weight = stored.read() if expert is None else stored.expert(expert)
        return self._asked().encode(weight.t().contiguous() if frozen.is_turned else weight, device)

    def _asked(self) -> Nf4 | Int8:
        return Int8() if self._quantize == "int8" else Nf4()

    def _configured(self, name: str, is_stack: bool) -> Format | None:
        settings = self._source.raw["quantization_config"]
        skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or ()
        if any(_is_skipped(name.rpartition(".")[0], each) for each in skipped):
            return None
        if self._quantize == "fp8":
            return Fp8(fp8_block(self._source.raw))
        if self._quantize == "mxfp4":
            return Mxfp4() if is_stack else None
        if is_stack and not self._source.has_packed_experts:
            return None
        return (
            Int8()
            if self._quantize == "int8"
            else Nf4(bool(settings.get("bnb_4bit_use_double_quant")), self._quantize)
        )


def _is_skipped(layer: str, pattern: Any) -> bool:
    try:
        return not should_convert_module(layer, [str(pattern)])
    except re.error:
        return False


def _format_in_files(stored: Stored, is_stack: bool) -> Format | None:
    if not is_stack:
        return stored.packed.format if stored.packed else None
    if not stored.is_by_expert:
        return None
    every = [each.packed for expert in range(stored.shape[0]) for each in stored.matrices(expert)]
    kinds = {each and (each.format, each.shape) for each in every}
    if len(kinds) > 1 and None not in kinds:
        raise not_as_configured(stored.name)
    # One expert that is left in 16 bits makes the whole stack so.
    return (
        None if None in kinds or every[0] is None else Stacked(every[0].format, len(every) // stored.shape[0])
    )

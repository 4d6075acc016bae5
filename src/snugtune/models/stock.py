"""The stock path: transformers' own forward on padded batches, with full logits and PEFT's layers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from snugtune.data.packing import Batch, as_rows
from snugtune.models.network import Backbone, Network
from snugtune.models.runtime import Runtime
from snugtune.models.targets import transformer_layers
from snugtune.objectives.sft import Sft
from snugtune.ops.attention import kernels
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.device import Device
from snugtune.ops.dropout import MaskPool
from snugtune.ops.labels import labelled
from snugtune.ops.loss import Head, NewRows
from snugtune.ops.tiled_loss import tiled_loss

_IGNORED = -100


class _OwnLogits(Backbone):
    """It gives logits, and the network's head leaves them as they are."""

    decodes, has_idle_parameters = False, True

    def __init__(self, model: Any, runtime: Runtime) -> None:
        super().__init__()
        self.model, self._runtime = model, runtime

    def layers(self) -> list[nn.Module]:
        return list(transformer_layers(self.model).values())

    def forward(self, batch: Batch) -> Tensor:
        with _casting(self._runtime):
            return own_logits(self.model, batch, self._runtime.device)


class StockNetwork(Network):
    def __init__(self, model: Any, runtime: Runtime, new_rows: NewRows | None) -> None:
        head = Head(model, None, new_rows, runtime.matmul, runtime.setup.loss_chunk)
        super().__init__(model, runtime, _OwnLogits(model, runtime), head, new_rows)

    def adapters(self) -> dict[str, tuple[Tensor, Tensor]]:
        return super().adapters() | {
            name: (module.lora_A["default"].weight, module.lora_B["default"].weight)
            for name, module in self.model.named_modules()
            if hasattr(module, "lora_A")
        }

    def _loss(self, batch: Batch) -> Tensor:
        smoothing = self.runtime.job.label_smoothing if self.training else 0.0
        setup, device = self.runtime.setup, self.runtime.device
        with _casting(self.runtime):
            if not isinstance(self.objective, Sft):
                return self.objective.loss(
                    _padded_logits(self.model, batch, device), self.head, batch, device
                )
            if setup.stock_loss != "full":
                return self._tiled_loss(batch)
            return _own_loss(self.model, batch, device, smoothing)

    def _tiled_loss(self, batch: Batch) -> Tensor:
        inputs, labels = _inputs(self.model, batch, self.runtime.device)
        hidden = self.model.base_model(**inputs).last_hidden_state[:, :-1].flatten(0, 1)
        weight, is_fused = self.model.get_output_embeddings().weight, self.runtime.setup.stock_loss == "tiles"
        return tiled_loss(hidden, weight, labels[:, 1:].flatten(), self.runtime.dtype, is_fused)


def _casting(runtime: Runtime) -> AbstractContextManager[Any]:
    return (
        torch.autocast(runtime.device.torch.type, runtime.dtype) if runtime.setup.autocast else nullcontext()
    )


def _inputs(model: Any, batch: Batch, device: Device) -> tuple[dict[str, Any], Tensor]:
    """The keywords for the model, and the labels."""
    flat_labels = np.full_like(batch.tokens, _IGNORED)
    flat_labels[batch.trained_at] = batch.tokens[batch.trained_at]
    labels = device.put(as_rows(flat_labels, batch.lengths, _IGNORED))
    ids, lengths = (
        (batch.source, batch.source_lengths) if len(batch.source) else (batch.tokens, batch.lengths)
    )
    inputs = {
        "input_ids": device.put(as_rows(ids, lengths, getattr(model.config, "pad_token_id", None) or 0)),
        "attention_mask": device.put(as_rows(np.ones_like(ids), lengths, 0)),
        "use_cache": False,
    }
    return inputs, labels


def _padded_logits(model: Any, batch: Batch, device: Device) -> Tensor:
    """Of the trained tokens, from one call of the model, so that every process gathers a sharded layer as often."""
    is_seq2seq = len(batch.source) > 0
    inputs, labels = _inputs(model, batch, device)
    logits = model(**inputs, **({"labels": labels} if is_seq2seq else {})).logits
    places = np.flatnonzero(as_rows(np.ones_like(batch.tokens), batch.lengths, 0))[batch.trained_at]
    return logits.flatten(0, 1).index_select(0, device.put(places - (not is_seq2seq)))


def _own_loss(model: Any, batch: Batch, device: Device, smoothing: float = 0.0) -> Tensor:
    """The sum of a batch's losses, by the model's own forward."""
    is_seq2seq = len(batch.source) > 0
    inputs, labels = _inputs(model, batch, device)
    output = model(**inputs, labels=labels)
    if not smoothing and output.loss is not None and output.loss.dtype == torch.float32:
        return output.loss * batch.trained_count
    logits, labels = (output.logits, labels) if is_seq2seq else (output.logits[:, :-1], labels[:, 1:])
    with labelled("loss"):
        return functional.cross_entropy(
            logits.float().flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=smoothing
        )


def own_logits(model: Any, batch: Batch, device: Device) -> Tensor:
    """Of the trained tokens, by the model's own forward on each example alone."""
    found = []
    for each in batch.each_alone():
        tokens_1T = device.put(each.tokens[None])
        if len(each.source):
            logits = model(input_ids=device.put(each.source[None]), labels=tokens_1T, use_cache=False).logits
        else:
            logits = model(input_ids=tokens_1T, use_cache=False).logits
        found.append(logits[0, device.put(each.trained_at - (not len(each.source)))])
    return torch.cat(found)


def attention_implementation(kernel: str) -> str | None:
    """transformers picks a GPU's kernel from the tensors' device, so a trace has to name it."""
    if kernel in ("sdpa", "eager"):
        return "eager" if kernel == "eager" else None
    name = f"snugtune_{kernel[0]}"  # transformers treats any name with "flash" in it as its own.
    transformers.AttentionInterface.register(name, {"flash": _flash, "math": _math}.get(kernel, _efficient))
    if kernel != "flash":
        transformers.AttentionMaskInterface.register(name, transformers.masking_utils.eager_mask)
    return name


def _attention_dtype(v: Tensor) -> torch.dtype:
    """Autocast reaches PyTorch's own attention function, but not a kernel that is called by name."""
    return torch.get_autocast_dtype(v.device.type) if torch.is_autocast_enabled(v.device.type) else v.dtype


def _math(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    """What PyTorch falls back on where no fused kernel applies. It keeps every score, in fp32."""
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa_attention_forward(*arguments, **options)


def _flash(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    # Padding comes last, where a causal query never looks, so no mask is needed.
    q, k, v = (x.to(_attention_dtype(v)).transpose(1, 2) for x in (q, k, v))
    return kernels.flash(q, k, v, None, q.shape[1], options.get("sliding_window"), scaling, dropout), None


def _efficient(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    *,
    scaling: float,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    bias = options.get("position_bias")
    if mask is not None:
        bias = mask if bias is None else bias + mask
    v = v.to(_attention_dtype(v))
    scoring = Scoring(scaling, MaskPool(Device("meta")).site(dropout, v.dtype))
    bias = None if bias is None else bias.to(v.dtype)
    return kernels.efficient(q.to(v.dtype), k.to(v.dtype), v, bias, False, scoring, 0).transpose(1, 2), None

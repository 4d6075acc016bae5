"""A saved model as transformers and PEFT load it, for code that needs their own objects."""

from typing import Any

import peft
import torch
import transformers

from snugtune.inference.saved import Saved
from snugtune.models.generation_config import token_settings
from snugtune.models.probe.probing import traits_by_kind
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.errors import import_extra


def open_stock(saved: Saved, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model and its tokenizer. `options` are `from_pretrained`'s, and win over what the run did."""
    source = saved.base_source if saved.adapter else saved.source
    dtype = options.get("dtype", _dtype(saved))
    settings = {"revision": source.commit, "dtype": dtype, "trust_remote_code": False}
    if torch.cuda.is_available():
        settings["device_map"] = "auto"
    if saved.adapter and (stretched := saved.file("base_config.json")):
        settings["config"] = transformers.AutoConfig.from_pretrained(stretched)
    if source.saved_quantization == "none" and saved.usage.quantize in ("nf4", "int8"):
        settings["quantization_config"] = _quantization(saved.usage.quantize, dtype)
    model = source.model_class.from_pretrained(source.name, **settings | options)
    # PEFT does not read the generation config beside an adapter, which has the run's stop tokens and limit.
    tokens = token_settings(model.config, saved.stop_ids, saved.generation)
    model.generation_config = transformers.GenerationConfig.from_dict(saved.generation | tokens)
    if saved.adapter:
        model = peft.PeftModel.from_pretrained(model, saved.name, revision=saved.commit)
    return model.eval(), saved.prompter.encoder.tokenizer


def _dtype(saved: Saved) -> torch.dtype:
    """fp32 on a CPU. On a card 16 bits if the model can bear them, since fp32 may not fit."""
    if not torch.cuda.is_available():
        return torch.float32
    if torch.cuda.get_device_capability() >= (8, 0):
        return torch.bfloat16
    setup = saved.request and saved.request.earlier_setup
    overflows = traits_by_kind(saved.source).overflows or (setup and setup.fp32_residual)
    return TORCH_DTYPES["fp32" if overflows else "fp16"]


def _quantization(quantize: str, dtype: Any) -> Any:
    """The adapter learned beside the rounded weights, so it gets those again."""
    import_extra("bitsandbytes", "quantize", "A quantized run")
    if quantize == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=None if dtype == "auto" else dtype,
    )

"""A model's config.json: parsing it as transformers does, and the changes that a job makes to it."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import transformers

from snugtune.spec.errors import InputError
from snugtune.spec.setup import Quantize

DEPTH_KEYS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_blocks", "num_layers_per_stack"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
)
_TEXT_KEYS = ("text_config", "encoder", "decoder")
_MAX_LAYERS = 1000


def without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """A config, or one inside it, can name a hub repository whose code transformers would download and run."""
    return {
        key: without_kernels(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.lstrip("_").startswith(("attn_implementation", "experts_implementation"))
    }


def parse_config(name: str, raw: dict[str, Any]) -> Any:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in raw:
            raise InputError(
                f"The model {name} brings its own code, which snugtune never runs.",
                "Use a version of it that transformers supports by itself.",
            )
        raise InputError(
            f"The model {name} has the type {model_type!r}, which transformers {transformers.__version__} lacks.",
            "Check its config.json, or run: pip install --upgrade transformers",
        )
    # `AutoConfig` has rules of its own, which it applies only to a file.
    with tempfile.TemporaryDirectory() as folder:
        settings = {key: value for key, value in raw.items() if key != "configuration_files"}
        Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            message = f"The config.json of {name} is not valid: {error}"
            raise InputError(message, "Correct that value in config.json.") from error
    config.name_or_path = name
    if auto_class(config) is None:
        raise not_a_text_model(name, config)
    depths = (vars(stack).get(key) for stack in text_stacks(config).values() for key in DEPTH_KEYS)
    if any(isinstance(depth, int) and depth > _MAX_LAYERS for depth in depths):
        raise InputError(f"The model {name} has over {_MAX_LAYERS} layers.", "Check its config.json.")
    return config


def not_a_text_model(name: str, config: Any) -> InputError:
    return InputError(
        f"The model {name} is a {config.model_type}, which does not write text from text.",
        "Give a causal or an encoder-decoder language model, such as google/flan-t5-small.",
    )


def auto_class(config: Any) -> Any:
    """The one that builds the published class. None for a model that does not write text."""
    kind = type(config)
    if config.is_encoder_decoder:
        is_known = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForSeq2SeqLM if is_known else None
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return None
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if "text_config" in config.sub_configs and not (is_causal and _names_causal_class(config)):
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
        # Some models that hear sound are listed only there.
        if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM if is_causal else None


def _names_causal_class(config: Any) -> bool:
    """A text tower can be saved alone, beside the config of the whole."""
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__ in (config.architectures or ())


def text_stacks(config: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The configs that describe stacks of text layers, by the keys that lead to them. A decoder's comes last."""
    inner = [key for key in _TEXT_KEYS if key in config.sub_configs and getattr(config, key, None)]
    found = (text_stacks(getattr(config, key), (*path, key)) for key in inner)
    return {key: stack for each in found for key, stack in each.items()} or {path: config}


def every_config(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from every_config(inner)


def is_dropout(key: str) -> bool:
    return "dropout" in key or key.endswith("pdrop")


def set_dropout(config: Any, probability: float) -> None:
    for each in every_config(config):
        for key, value in list(vars(each).items()):
            if is_dropout(key) and type(value) in (int, float):
                # A config may insist on the type of its default.
                setattr(each, key, probability or type(value)(0))


def scale_rope(name: str, config: Any, factor: float) -> None:
    scaled = {"rope_type": "linear", "factor": factor}
    for stack in text_stacks(config).values():
        parameters = vars(stack).get("rope_parameters") or {}
        by_kind = {kind: each for kind, each in parameters.items() if isinstance(each, dict)}
        if any(each.get("rope_type") != "default" for each in by_kind.values() or [parameters]):
            has = "already scales its rotary positions" if parameters else "has no rotary positions"
            raise InputError(f"--rope-scaling does not apply: {name} {has}.", "Leave it out.")
        # A window sees no longer distances in a longer text.
        far = {kind: each | scaled for kind, each in by_kind.items() if "sliding" not in kind}
        stack.rope_parameters = parameters | (far if by_kind else scaled)
        stack.max_position_embeddings = int(stack.max_position_embeddings * factor)


def saved_quantization(name: str, raw: dict[str, Any]) -> Quantize:
    settings = raw.get("quantization_config")
    if not settings:
        return "none"
    kind = settings.get("quant_method") if isinstance(settings, dict) else "an unknown method"
    if kind in ("fp8", "mxfp4"):
        return cast(Quantize, kind)
    if kind in (None, "bitsandbytes") and settings.get("load_in_8bit"):
        return "int8"
    if kind in (None, "bitsandbytes") and settings.get("load_in_4bit"):
        return "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    raise InputError(
        f"The model {name} is quantized with {kind}, and only bitsandbytes, FP8 and MXFP4 can be tuned.",
        "Give the model that it was made from, which its model card names as `base_model`, and add "
        "`--quantize nf4`. That needs about as much memory as any other 4-bit format.",
    )


def fp8_block(raw: dict[str, Any]) -> tuple[int, int] | None:
    match raw.get("quantization_config"):
        case {"weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None

"""A model as its config describes it, with no weights read."""

import contextlib
import copy
import inspect
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from snugtune.models.configs import (
    auto_class,
    every_config,
    fp8_block,
    not_a_text_model,
    parse_config,
    saved_quantization,
    scale_rope,
    set_dropout,
    text_stacks,
    without_kernels,
)
from snugtune.models.depth import layer_kinds, period, set_depth, shorten_towers
from snugtune.models.experts import ExpertSizes, expert_sizes, has_own_experts, publishes_each_expert, routers
from snugtune.models.hub import DOWNLOAD_AGAIN
from snugtune.models.no_values import NoFirstValues
from snugtune.models.targets import transformer_layers
from snugtune.models.towers import remove_towers
from snugtune.models.weights.checkpoint import Checkpoint, Entry, is_downloaded
from snugtune.spec.errors import InputError
from snugtune.spec.hub import fetch, resolve_commit
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts
from snugtune.spec.setup import BITSANDBYTES_FORMATS, Dtype, Quantize

_MOST_DENSE_LAYERS = 6
_DTYPE_NAMES: dict[str, Dtype] = {"bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: Any
    # config.json as written, less its choice of kernels: transformers overrides some of its keys.
    raw: dict[str, Any]
    # Of a hub model. Every file comes from it.
    commit: str | None = None
    # The published generation config.
    generation: dict[str, Any] = field(default_factory=dict)
    # Tensors that an adapter brings in place of the model's own.
    replaced: dict[str, Entry] = field(default_factory=dict)
    # The names of a head and an embedding that the files hold as one, and that those tensors set apart.
    untied: tuple[str, ...] = ()
    # Whether it is some model with fewer layers than that has.
    is_cut: bool = False

    @classmethod
    def open(cls, job: Job) -> "ModelSource":
        """The config, with the job's changes to dropout and positions applied."""
        commit = resolve_commit(job.model, job.revision)
        path = fetch(job.model, "config.json", commit)
        if path is None:
            is_run = (Path(job.model) / "job.yaml").exists() or fetch(
                job.model, "adapter_config.json", commit
            )
            fix = "That is a tuned adapter: name its base model." if is_run else "Give a transformers model."
            raise InputError(f"The model {job.model} has no config.json.", fix)
        raw = without_kernels(read_json(path))
        config = parse_config(job.model, raw)
        if generation_path := fetch(job.model, "generation_config.json", commit):
            generation = read_json(generation_path)
        else:
            # Older models keep these settings in their config.
            known = transformers.GenerationConfig().to_dict()
            generation = {key: value for key, value in raw.items() if key in known and value is not None}
        if job.dropout is not None:
            set_dropout(config, job.dropout)
        if job.rope_scaling not in (None, 1):
            scale_rope(job.model, config, job.rope_scaling or 1)
        return cls(job.model, config, raw, commit, generation)

    def checkpoint(self) -> Checkpoint:
        """Downloads the weights if they are not cached."""
        checkpoint = Checkpoint(self.name, commit=self.commit)
        checkpoint.fp8_block = fp8_block(self.raw)
        return checkpoint

    @property
    def is_downloaded(self) -> bool:
        return is_downloaded(self.name, self.commit)

    @property
    def is_seq2seq(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def model_class(self) -> Any:
        """The `AutoModel` that gives the published class."""
        return auto_class(self.config)

    @property
    def text_config(self) -> Any:
        """Of the layers that write text: the config itself, or one inside it."""
        return list(text_stacks(self.config).values())[-1]

    @cached_property
    def facts(self) -> ModelFacts:
        text = self.text_config
        max_positions = getattr(text, "max_position_embeddings", None)
        is_rotary = vars(text).get("rope_parameters") is not None or hasattr(text, "rotary_dim")
        ends = (getattr(self.config, "eos_token_id", None), getattr(text, "eos_token_id", None))
        end_ids = token_ids(*ends, self.generation.get("eos_token_id"))
        usual = token_ids(*(getattr(type(each), "eos_token_id", None) for each in (self.config, text)))
        published = token_ids(self.generation.get("eos_token_id"))
        return ModelFacts(
            model_type=self.config.model_type,
            is_seq2seq=self.is_seq2seq,
            vocab_size=text.vocab_size,
            max_positions=max_positions if isinstance(max_positions, int) and max_positions > 0 else None,
            positions_are_learned=max_positions is not None and not is_rotary,
            end_ids=end_ids,
            chosen_end_ids=tuple(each for each in published if len(published) > 1 or each not in usual),
        )

    @property
    def saved_dtype(self) -> Dtype:
        places = (self.raw, self.raw.get("text_config") or {})
        names = (each.get(key) for each in places for key in ("dtype", "torch_dtype"))
        return _DTYPE_NAMES.get(str(next(filter(None, names), None)), "fp32")

    @property
    def saved_quantization(self) -> Quantize:
        return saved_quantization(self.name, self.raw)

    @property
    def has_separate_head(self) -> bool:
        """Whether a T5 has a head of its own, although transformers marks every T5's as tied."""
        return self.is_seq2seq and (
            self.raw.get("tie_word_embeddings") is False
            or self.raw.get("scale_decoder_outputs") is False
            or self.config.model_type in ("mt5", "umt5")
        )

    @cached_property
    def layer_kinds(self) -> list[list[int]]:
        """For each stack, a number for each layer, which is the same for layers of one kind."""
        return layer_kinds(self.config, self.outline)

    @property
    def kinds_of_layer(self) -> int:
        """In the stack that has most."""
        return max((len(set(stack)) for stack in self.layer_kinds), default=1)

    @property
    def layer_period(self) -> int:
        """The smallest depth whose layers, repeated, give the model's. The whole depth where nothing repeats."""
        return period(self.layer_kinds)

    @cached_property
    def layer_names(self) -> list[str]:
        return list(transformer_layers(self.outline))

    @cached_property
    def layer_count(self) -> int:
        """Of the encoder and the decoder together."""
        return len(self.layer_names) or getattr(self.text_config, "num_hidden_layers", 1)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.outline.parameters())

    @cached_property
    def has_routers(self) -> bool:
        return bool(routers(self.outline))

    @cached_property
    def has_own_stacks(self) -> bool:
        """Whether it has stacked experts that do not go through transformers' experts interface."""
        return has_own_experts(self.outline) and any(each.dim() == 3 for each in self.outline.parameters())

    @cached_property
    def experts(self) -> ExpertSizes | None:
        """Of those that go through transformers' experts interface."""
        return expert_sizes(self.outline)

    @cached_property
    def has_packed_experts(self) -> bool:
        """For a model from bitsandbytes, which quantized experts only while they were linear layers."""
        if not self.experts or self.saved_quantization not in BITSANDBYTES_FORMATS:
            return False
        with contextlib.suppress(InputError):
            if Path(self.name).is_dir():
                names = self.checkpoint().entries
                return any(".experts." in name and name.endswith((".absmax", ".SCB")) for name in names)
        return str(self.raw.get("transformers_version")).startswith("4.") and publishes_each_expert(
            self.outline
        )

    @cached_property
    def fixed_parameters(self) -> set[str]:
        """Those that the model never trains, such as a table of sinusoids."""
        return {name for name, each in self.outline.named_parameters() if not each.requires_grad}

    @cached_property
    def can_checkpoint(self) -> bool:
        model = self.outline
        has_layers = any(isinstance(each, GradientCheckpointingLayer) for each in model.modules())
        return bool(model.supports_gradient_checkpointing and has_layers)

    @cached_property
    def outline(self) -> Any:
        """A skeleton that is only looked at."""
        return self.skeleton()

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The published class with every tensor on the meta device, less what text does not pass through."""
        model = self.whole_skeleton(dtype)
        inputs = inspect.signature(model.forward).parameters
        needs_more = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and name != "input_ids"
            for name, each in inputs.items()
        )
        if "input_ids" not in inputs or needs_more or model.get_output_embeddings() is None:
            raise not_a_text_model(self.name, self.config)
        remove_towers(model)
        _move_to_meta(model)
        if self.has_separate_head or self.untied:
            untie_head(model)
        return model

    def whole_skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        config = copy.deepcopy(self.config)
        for each in every_config(config):
            vars(each).pop("quantization_config", None)
            # It would add the balancing loss even where the router is frozen.
            vars(each).update({"output_router_logits": False} if "output_router_logits" in vars(each) else {})
            # Out of training, RWKV would divide some of its weights in place, and they would be saved so.
            vars(each).update({"rescale_every": 0} if "rescale_every" in vars(each) else {})
        try:
            with torch.device("meta"), NoFirstValues():
                return self.model_class.from_config(config, dtype=dtype, trust_remote_code=False)
        except ImportError as error:
            message = f"The model {self.name} needs another package. {' '.join(str(error).split())}"
            raise InputError(message, "Install it, and try again.") from error

    @cached_property
    def built_dtypes(self) -> dict[str, torch.dtype]:
        """Of every parameter and buffer when the model is built in bf16. Some stay in fp32 by its own code."""
        model = self.skeleton(torch.bfloat16)
        named = (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        )
        return {name: each.dtype for name, each in named}

    @cached_property
    def shallow(self) -> "ModelSource":
        """With as few layers as show every kind. A model may begin with a few dense layers before its experts."""
        # The first layer needs no gradient for its input, so one alone is not typical.
        depth = max(2, self.kinds_of_layer)
        fewer = (
            self.with_depth(each) for each in range(depth, depth + _MOST_DENSE_LAYERS if self.experts else 0)
        )
        return next((each for each in fewer if each.experts), None) or self.with_depth(depth)

    def first_layer_alone(self) -> "ModelSource | None":
        """None where the shape of some weight follows the depth, as Gemma 4's embeddings for each layer do."""
        first, whole = self.with_depth(1), dict(self.outline.named_parameters())
        fits = all(
            name in whole and each.shape == whole[name].shape
            for name, each in first.outline.named_parameters()
        )
        return first if fits and first is not self else None

    def with_depth(self, depth: int) -> "ModelSource":
        """The same model with this many layers in each stack, which is quicker to trace.

        They are its first layers, and so suit its files, if `depth` is 1 or those layers are of every kind.
        """
        made = vars(self).setdefault("depths", {})
        if depth not in made:
            made[depth] = self._cut_to(depth)
        return made[depth]

    def _cut_to(self, depth: int) -> "ModelSource":
        config = copy.deepcopy(self.config)
        set_depth(config, depth)
        shorten_towers(config)
        shallow = replace(self, config=config, is_cut=True)
        # Zamba's layers share weights in a pattern that a few layers cannot have, so it stays whole.
        with contextlib.suppress(ValueError):
            return shallow if shallow.layer_count else self
        return self


def _move_to_meta(model: Any) -> None:
    """A few of torch's constructors ignore the default device."""
    for module in model.modules():
        for name, each in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not each.is_meta:
                empty = torch.empty_like(each, device="meta")
                is_parameter = isinstance(each, torch.nn.Parameter)
                setattr(
                    module, name, torch.nn.Parameter(empty, each.requires_grad) if is_parameter else empty
                )


def untie_head(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def token_ids(*settings: Any) -> tuple[int, ...]:
    """Each setting is an id, a list of them or None."""
    every = (each for value in settings for each in (value if isinstance(value, list) else [value]))
    return tuple(dict.fromkeys(each for each in every if type(each) is int and each >= 0))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}", DOWNLOAD_AGAIN) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.", DOWNLOAD_AGAIN)
    return content

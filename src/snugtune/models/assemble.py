"""From a config and a checkpoint to a network that is ready to train, in one fixed order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from snugtune.models.adapter import SavedAdapter
from snugtune.models.backbone import TransformersBackbone
from snugtune.models.balancing import Balancing, balancing_weight
from snugtune.models.experts import expert_stacks
from snugtune.models.network import Network
from snugtune.models.passes.attention import set_attention
from snugtune.models.passes.experts import (
    attach_adapters,
    keep_hidden_states,
    parameter_adapters,
    swap_experts,
)
from snugtune.models.passes.linear import (
    add_adapters,
    first_adapter_values,
    movable_layers,
    our_linear,
    swap_linears,
)
from snugtune.models.peft_settings import lora_settings
from snugtune.models.probe.probing import traits_by_kind, traits_of
from snugtune.models.runtime import Runtime
from snugtune.models.source import ModelSource
from snugtune.models.starting_rows import start_as_unknown
from snugtune.models.stock import StockNetwork, attention_implementation
from snugtune.models.t5 import T5_TYPES, T5Backbone, decoder_start_id
from snugtune.models.targets import matches, transformer_layers
from snugtune.models.weights.checkpoint import Checkpoint
from snugtune.models.weights.initializing import compute_buffers
from snugtune.models.weights.loading import Loader, Movable
from snugtune.models.weights.named import Weights
from snugtune.ops.device import TORCH_DTYPES, Device
from snugtune.ops.dropout import MaskPool
from snugtune.ops.experts.stack import Stack
from snugtune.ops.linear import Linear
from snugtune.ops.loss import Head, NewRows
from snugtune.ops.matmul import Matmul
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup

# The gain of `NewRows`, as a multiple of the head's typical weight, which is 0.1 in one model and 20 in another.
# The first is for an encoder-decoder, and the second for a causal model, whose learning rate is lower.
_NEW_ROW_GAINS, _SAMPLED_ROWS = (40, 200), 1024


def assemble(
    source: ModelSource,
    job: Job,
    setup: Setup,
    device: Device,
    checkpoint: Checkpoint | None,
    new_token_ids: tuple[int, ...] = (),
    shard: Callable[[nn.Module], object] | None = None,
    loader: Loader | None = None,
    unknown_id: int | None = None,
) -> Network:
    """`job` has its defaults resolved. With no checkpoint the weights have no values.

    A setup that shards weights needs `shard`, which gets each layer as soon as it is loaded, and then the rest.
    For training, `unknown_id` is the tokenizer's, from whose row an encoder-decoder's new tokens start.
    """
    loader = loader or Loader(source, setup, device, checkpoint)
    earlier = SavedAdapter.open(job.adapter) if job.adapter and checkpoint else None
    earlier_rows = earlier.new_rows(Weights(source)) if earlier else {}
    new_token_ids = tuple(sorted({*new_token_ids, *earlier_rows}))
    matmul = Matmul(TORCH_DTYPES[setup.dtype], setup.matmul)
    runtime = Runtime(job, setup, device, matmul, MaskPool(device), _residual_dtype(source, setup))
    build = _stock_network if setup.path == "stock" else _our_network
    network = build(source, runtime, loader, new_token_ids)
    keep_hidden_states(network.layers(), runtime)
    if source.has_routers and (weight := balancing_weight(source.outline, job)):
        network.balancing = Balancing(network.model, weight)
    for matrix in (matrix for pair in network.adapters().values() for matrix in pair):
        matrix.data = matrix.data.to(TORCH_DTYPES[setup.adapter_storage])
    network.weights_on_device, network.weights_on_host = loader.on_device, loader.on_host
    network.streamed_bytes = loader.streamed_bytes
    # A model with no adapter is quantized only to be used.
    if job.method != "lora" and setup.quantize == "none":
        _unfreeze(network.model, source, job)
    if earlier is not None:
        earlier.load_into(network, earlier_rows)
    if shard is not None:
        for layer in network.layers():
            loader.materialize(layer)
            shard(layer)
        loader.materialize(network)
    fresh_ids = [each for each in new_token_ids if each not in earlier_rows]
    # The other objectives measure against the starting model, which must then be the base itself.
    if fresh_ids and unknown_id is not None and source.is_seq2seq and job.is_supervised:
        start_as_unknown(network, fresh_ids, unknown_id)
    if shard is not None:
        shard(network)
    return network.train()


def _residual_dtype(source: ModelSource, setup: Setup) -> torch.dtype:
    if setup.dtype != "fp16" or setup.path == "stock":
        return TORCH_DTYPES[setup.dtype]
    # In fp16, transformers' encoders wait for the card in each layer, to look for an overflow.
    is_wide = setup.fp32_residual or source.is_seq2seq or traits_by_kind(source).overflows
    return torch.float32 if is_wide else torch.float16


def _our_network(
    source: ModelSource, runtime: Runtime, loader: Loader, new_token_ids: tuple[int, ...]
) -> Network:
    job, setup = runtime.job, runtime.setup
    traits = traits_by_kind(source) if runtime.device.is_traced else traits_of(source)
    if traits.path == "stock" or (setup.path == "fast" and traits.path != "fast"):
        message = f"With all its layers, this model cannot take the {setup.path} path: {traits.why_not_fast}."
        raise InputError(message, "Add: --set path=stock")
    model = _skeleton(source, runtime.device, loader)
    movable, adapters = movable_layers(model, traits, is_stock=False), parameter_adapters(model, runtime)
    linears = swap_linears(model, runtime, narrow=() if setup.fp32_residual else traits.narrow)
    stacks = swap_experts(model, runtime, traits.unread_experts)
    loader.load(
        model, _movable(model, movable, linears, stacks), traits.joined if setup.join_projections else ()
    )
    attach_adapters(model, adapters, stacks)
    if job.method == "lora":
        add_adapters(linears, runtime, traits)
    new_rows = _new_rows(model, job, runtime.device, loader, new_token_ids)
    head = Head(model, traits.head, new_rows, runtime.matmul, setup.loss_chunk, setup.names_a_card)
    if source.config.model_type in T5_TYPES:
        return Network(model, runtime, T5Backbone(model, runtime, head), head, new_rows)
    return Network(model, runtime, TransformersBackbone(model, runtime, traits, head), head, new_rows)


def _stock_network(
    source: ModelSource, runtime: Runtime, loader: Loader, new_token_ids: tuple[int, ...]
) -> Network:
    import peft

    job, setup, device = runtime.job, runtime.setup, runtime.device
    if job.dora:
        fix = "Train without --dora. To use a DoRA adapter, run `snugtune export`, and give the merged model."
        raise InputError("DoRA needs the fast or the padded path, and this job is on the stock path.", fix)
    model = _skeleton(source, device, loader)
    movable = movable_layers(model, traits_by_kind(source), is_stock=True) if setup.quantize != "none" else []
    originals = {name: model.get_submodule(name) for names in movable for name in names}
    quantized = {name: our_linear(module, runtime.matmul) for name, module in originals.items()}
    for name, linear in quantized.items():
        model.set_submodule(name, linear)
    adapters = parameter_adapters(model, runtime)
    # PEFT would copy every stack in each forward pass, and bitsandbytes would leave them in 16 bits.
    stacks = swap_experts(model, runtime) if adapters or _quantizes_experts(model, loader) else {}
    loader.load(model, _movable(model, movable, quantized, stacks))
    # PEFT adapts only layers that it knows, so it gets the empty originals, and ours go back in after.
    for name, module in originals.items():
        if matches(name, job.targets or ()):
            model.set_submodule(name, module)
    if implementation := attention_implementation(setup.attention):
        set_attention(model, implementation)
    new_rows = _new_rows(model, job, device, loader, new_token_ids)
    if job.method == "lora" and (given := lora_settings(source.outline, job))["target_modules"]:
        linears_only: dict[str, Any] = {
            "target_parameters": None,
            "rank_pattern": {},
            "alpha_pattern": {},
            "lora_dropout": job.lora_dropout,
        }
        settings = peft.LoraConfig(**given | linears_only)
        try:
            peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
        except ValueError as error:
            fix = f"Give --targets with fewer of: {', '.join(job.targets or ())}"
            raise InputError(f"PEFT cannot add these adapters to this model: {error}", fix) from error
        for name, module in model.named_modules():
            if hasattr(module, "lora_A"):
                down, up = module.lora_A["default"], module.lora_B["default"]
                down.weight = nn.Parameter(
                    first_adapter_values(name, tuple(down.weight.shape), job.seed, device)
                )
                up.weight = nn.Parameter(device.empty(tuple(up.weight.shape), torch.float32).zero_())
                module.base_layer = quantized.get(name, module.base_layer)
    # After PEFT, which freezes all that is not its own.
    attach_adapters(model, adapters, stacks)
    if setup.checkpointed_layers:
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
        for index, layer in enumerate(transformer_layers(model).values()):
            layer.gradient_checkpointing = index < setup.checkpointed_layers
    return StockNetwork(model, runtime, new_rows)


def _movable(
    model: Any, names: list[list[str]], linears: dict[str, Linear], stacks: dict[str, Stack]
) -> Movable:
    return [
        {f"{name}.weight": linears[name] for name in own}
        | {name: each for name, each in stacks.items() if name.startswith(f"{prefix}.")}
        for prefix, own in zip(transformer_layers(model), names, strict=False)
    ]


def _quantizes_experts(model: Any, loader: Loader) -> bool:
    return any(
        loader.quantizer.frozen(name, tuple(each.shape), False) for name, each in expert_stacks(model).items()
    )


def _skeleton(source: ModelSource, device: Device, loader: Loader) -> Any:
    model = source.skeleton()
    if source.config.model_type in T5_TYPES:
        model.config.decoder_start_token_id = decoder_start_id(model.config)
        # One module for the tied embeddings, or an engine would shard one and leave the others whole.
        model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    loader.settle_head(model)
    compute_buffers(model, device)
    return model


def _new_rows(model: Any, job: Job, device: Device, loader: Loader, ids: tuple[int, ...]) -> NewRows | None:
    if not ids or (job.method != "lora" and not job.freeze_embeddings):
        return None
    head = model.get_output_embeddings()
    change_ND = device.empty((len(ids), head.weight.shape[1]), torch.float32).zero_()
    rows = NewRows(
        device.put(np.array(ids, np.int64)),
        change_ND,
        1.0 if device.is_traced else _new_row_gain(model, loader),
    )
    head.register_forward_hook(rows.add_to_logits)
    return rows


def _new_row_gain(model: Any, loader: Loader) -> float:
    count = len(model.get_output_embeddings().weight)
    sample_ND = loader.head_rows(model, range(0, count, 1 + count // _SAMPLED_ROWS))
    typical = sample_ND.float().square().mean().sqrt().item()
    # Rounded, so that every precision of storage gives the same.
    return float(f"{typical * _NEW_ROW_GAINS[0 if model.config.is_encoder_decoder else 1]:.2g}") or 1.0


def _unfreeze(model: Any, source: ModelSource, job: Job) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in source.fixed_parameters)
    if job.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)

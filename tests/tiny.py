"""Tiny random models of every family, and the means to run a step on them."""

import numpy as np
import pytest
import torch
import transformers
from tiny_models import byte_tokenizer

from snugtune.data.corpus import Corpus
from snugtune.data.packing import share_of
from snugtune.models.assemble import assemble
from snugtune.models.source import ModelSource
from snugtune.models.targets import resolve_targets
from snugtune.ops.device import Device
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.engines.engine import Engine
from snugtune.step.engines.group import Group

VOCAB = 320
_IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "eos_token_id": 1}
_T5 = {
    **_IDS,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 64,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
_CAUSAL = {
    **_IDS,
    "bos_token_id": 2,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_LLAMA = {**_CAUSAL, "intermediate_size": 64, "num_key_value_heads": 2}
_GEMMA = {**_LLAMA, "head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 12}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 1024,
}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

# For plans alone.
LLAMA_SHAPE = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
CONFIGS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "ul2": ("t5", {**_T5, "feed_forward_proj": "gated-silu", "d_kv": 16, "num_decoder_layers": 3}),
    "mt5": ("mt5", {**_T5, "num_decoder_layers": 2}),
    "llama": ("llama", _LLAMA),
    "llama3": ("llama", {**_LLAMA, "rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 5}),
    "qwen2": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16}),
    "stablelm": ("stablelm", {**_LLAMA, "use_qkv_bias": True}),
    "stablelm-parallel": ("stablelm", {**_LLAMA, "use_parallel_residual": True, "qk_layernorm": True}),
    "gemma": ("gemma", {**_LLAMA, "head_dim": 16}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4},
    ),
    "phi3": (
        "phi3",
        {
            **_LLAMA,
            "rope_parameters": _LONGROPE,
            "original_max_position_embeddings": 1024,
            "sliding_window": 9,
        },
    ),
    "gpt2": ("gpt2", {**_CAUSAL, "scale_attn_by_inverse_layer_idx": True}),
    "neox": ("gpt_neox", {**_CAUSAL, "intermediate_size": 64}),
    "neox-serial": ("gpt_neox", {**_CAUSAL, "intermediate_size": 64, "use_parallel_residual": False}),
    "opt": ("opt", {**_CAUSAL, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "bart": (
        "bart",
        {
            **_IDS,
            "d_model": 32,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "init_std": 0.1,
            "encoder_ffn_dim": 64,
            "decoder_ffn_dim": 64,
        },
    ),
    "qwen3.5": ("qwen3_5_text", {**_LLAMA, **_DELTA_RULE, "head_dim": 16}),
    "bloom": ("bloom", {**_IDS, "hidden_size": 32, "n_layer": 3, "n_head": 4, "initializer_range": 0.1}),
}
# Bloom's attention is its own, so its examples are padded.
FAST_FAMILIES = [name for name in CONFIGS if name != "bloom"]
_MIXTURE = {**_LLAMA, "head_dim": 16, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
# Experts that are published one by one, ones with biases in turned stacks, and ones with no gate in some layers.
MIXTURES = {
    "qwen3-moe": ("qwen3_moe", {**_MIXTURE, "num_experts": 6, "moe_intermediate_size": 64}),
    "gpt-oss": ("gpt_oss", {**_MIXTURE, "num_local_experts": 6, "sliding_window": 7}),
    "nemotron": (
        "nemotron_h",
        {
            **_MIXTURE,
            "layers_block_type": ["moe", "attention", "moe"],
            "n_routed_experts": 6,
            "moe_intermediate_size": 24,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        {
            **_LLAMA,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
            "head_dim": 16,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 0,
            "sliding_window": 7,
        },
    ),
}
CONFIGS |= MIXTURES
PADDED = {"path": "padded", "attention": "eager"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def has_flash():
    return torch.cuda.get_device_capability() >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


def auto_class(config):
    return (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )


def save_tiny_model(name, folder, **changes):
    model_type, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **{**settings, **changes})
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    if name in ("flan-t5", "mt5"):
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.2)
    with torch.no_grad():
        # Fresh norms and biases are ones and zeros, which would hide one that is left out.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
        for parameter in (each for name, each in model.named_parameters() if name.endswith("_proj_bias")):
            parameter.normal_(std=0.2)
        # A fresh delta rule forgets at once, which would hide a state that leaks.
        for parameter in (each for name, each in model.named_parameters() if name.endswith("A_log")):
            parameter.sub_(4)
    model.save_pretrained(folder)
    byte_tokenizer(config.is_encoder_decoder).save_pretrained(folder)
    return str(folder)


def make_corpus(shapes, is_seq2seq, seed=0):
    """Random examples, from pairs of prompt length and answer length."""
    prompts, answers = np.array(shapes, np.int32).T
    trained = np.concatenate([np.arange(prompt + answer) >= prompt for prompt, answer in shapes])
    return Corpus(
        tokens=np.random.default_rng(seed).integers(3, VOCAB, len(trained), dtype=np.int32),
        trained=trained,
        offsets=np.cumsum([0, *(prompts + answers)]),
        source_lengths=prompts * is_seq2seq,
        trained_counts=answers,
        rows=np.arange(len(shapes)),
    )


def micro_batches(corpus, setup):
    rows, padded = np.arange(len(corpus)), setup.pads
    return list(share_of(corpus, rows, setup.micro_batch_tokens, padded, 0, 1, setup.shared_prefix))


def open_job(folder, **settings):
    job = Job(
        **{
            "model": folder,
            "rank": 4,
            "expert_rank": 2,
            "alpha": 8,
            "dropout": 0,
            "lr": 1e-3,
            "batch_size": 8,
            **settings,
        }
    )
    source = ModelSource.open(job)
    return job.model_copy(update={"targets": resolve_targets(source.skeleton(), job.targets)}), source


def make_step(folder, setup=None, device="cpu", new_token_ids=(), **settings):
    """With LoRA's B made random, since at zero it would hide every gradient of A."""
    job, source = open_job(folder, **settings)
    network = assemble(
        source, job, setup or Setup(), Device.named(device), source.checkpoint(), new_token_ids
    )
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for _, (_, up) in sorted(network.adapters().items()):
            up.copy_(torch.randn(up.shape, generator=generator) * 0.05)
    return Engine(network, Group())


def loss_and_gradients(step, corpus, loss_scale=1.0):
    network = step.network
    loss, _ = step.accumulate(micro_batches(corpus, network.runtime.setup), 0.0, 0, loss_scale).tolist()
    if adapters := network.adapters():
        named = {
            f"{name}.{side}": each
            for name, pair in adapters.items()
            for side, each in zip("AB", pair, strict=True)
        }
    else:
        named = {name: each for name, each in network.model.named_parameters() if each.requires_grad}
    gradients = {name: each.grad.float().cpu() / loss_scale for name, each in named.items()}
    step.discard_gradients()
    return loss, gradients


def assert_same(result, reference, tolerance=1e-4):
    (loss, gradients), (reference_loss, reference_gradients) = result, reference
    assert abs(loss - reference_loss) <= tolerance * abs(reference_loss)
    assert gradients.keys() == reference_gradients.keys()
    largest = max(each.norm() for each in reference_gradients.values())
    assert largest > 0
    for name, expected in reference_gradients.items():
        # A key's bias has a gradient of exactly zero, where only rounding is left to compare.
        scale = max(expected.norm(), 1e-3 * largest)
        assert (gradients[name] - expected).norm() <= tolerance * scale, name

"""A tiny random model of any type in transformers, made by shrinking that type's default config."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

from snugtune.models.experts import expert_modules, routers

VOCAB, DEPTH, WINDOW = 320, 4, 6
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

_SIZES = {
    VOCAB: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
        unpadded_vocab_size""",
    512: "max_position_embeddings n_positions n_ctx max_seq_len context_length max_encoder_position_embeddings",
    96: """intermediate_size decoder_ffn_dim encoder_ffn_dim d_ff ffn_dim ffn_hidden_size dim_ff dff d_inner
        intermediate_size_mlp feed_forward_size dense_intermediate_size mlp_only_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width
        cross_attention_hidden_size input_embedding_size output_embedding_size prompt_mid_dim embed_dim
        out_hidden_size ple_embed_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        global_head_dim""",
    16: """head_dim d_kv v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim d_head
        dim_head attention_head_size kv_channels hidden_size_per_layer_input mamba_d_head mamba_head_dim
        mamba_headdim mamba_d_state state_size ssm_state_size chunk_size mamba_chunk_size block_multiple_of""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads laurel_rank adapter_rank",
    WINDOW: "sliding_window sliding_window_size window_size attention_window_size attention_window local_radius",
    4: """num_attention_heads decoder_attention_heads encoder_attention_heads n_head n_heads num_heads
        attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads num_kv_heads
        num_encoder_attention_heads num_decoder_attention_heads num_experts n_routed_experts num_local_experts
        moe_num_experts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk
        moe_k num_experts_per_token top_k_experts
        encoder_layers decoder_layers num_encoder_layers num_decoder_layers depth num_layers_per_stack""",
    1: "n_group topk_group n_groups first_k_dense_replace",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_SMALL |= dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks"), DEPTH)
_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
# Where a type's sizes must suit each other in some other way, or its defaults leave a kind of layer out.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    **{name: {"decoder_start_token_id": 0} for name in ("longt5", "switch_transformers", "t5")},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp", "mamba"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * DEPTH},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind))


def _shrunk(kind: Any, usual: Any = None) -> dict[str, Any]:
    usual = usual or kind()
    fields = {field.name for field in dataclasses.fields(kind)}
    given = {key: value for key, value in usual.to_dict().items() if key in fields}
    depth = getattr(usual, "num_hidden_layers", None)
    settings: dict[str, Any] = {key: value for key, value in _IDS.items() if key in given}
    for key, value in given.items():
        if key in usual.sub_configs and (inner := getattr(usual, key)) is not None:
            settings[key] = {"model_type": inner.model_type} | _shrunk(type(inner), inner)
        elif key in _SMALL and (type(value) is int or key in ("head_dim", "num_key_value_heads")):
            settings[key] = _SMALL[key]
        elif isinstance(value, list | tuple) and len(value) == depth and key not in _IDS:
            # A layer of each kind, in turn.
            kinds = list(dict.fromkeys(value))
            settings[key] = [kinds[index % len(kinds)] for index in range(DEPTH)]
        elif key.endswith(("_token_id", "_token_index")) and type(value) is int and key not in _IDS:
            settings[key] = VOCAB - 1 - len(settings) % 16
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = _SMALL["num_attention_heads"]
        settings.pop("head_dim", None)
    if "is_decoder" in fields and not usual.is_encoder_decoder and usual.model_type in CAUSAL:
        settings["is_decoder"] = True
    return settings | _OWN.get(kind.model_type, {})


def auto_class(config: Any) -> Any:
    """That of the published model."""
    if config.is_encoder_decoder or config.model_type in SEQ2SEQ.keys() - CAUSAL.keys():
        return transformers.AutoModelForSeq2SeqLM
    if (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and "text_config" in config.sub_configs
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def tiny_model(model_type: str) -> Any:
    config = tiny_config(model_type)
    with torch.device("meta"):
        if (count := auto_class(config).from_config(config).num_parameters()) > 2 * 10**7:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    mixture = {*expert_modules(model).values(), *routers(model).values()}
    with torch.no_grad():
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                # Fresh norms, biases and gates are ones and zeros, which would hide one that is left out.
                if parameter.dim() < 2 and parameter.is_floating_point():
                    parameter.add_(torch.randn_like(parameter) * 0.2)
                # The usual small weights make attention so even that a wrong mask or position hardly shows.
                elif isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
                    parameter.normal_(std=0.1 if "t5" not in model_type else 0.05)
                # Fresh routers are zeros, which would send every token to the same experts.
                elif module in mixture:
                    parameter.normal_(std=0.1)
        # As in a fresh embedding. transformers clears Youtu's on loading, whatever the file holds.
        if (padding := getattr(model.get_input_embeddings(), "padding_idx", None)) is not None:
            model.get_input_embeddings().weight[padding] = 0
    return model.eval()


def byte_tokenizer(is_seq2seq: bool) -> Any:
    pieces = ["<pad>", "</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if is_seq2seq:
        core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def save_tiny(model_type: str, folder: Path) -> str:
    """With no tokenizer."""
    tiny_model(model_type).save_pretrained(folder)
    return str(folder)

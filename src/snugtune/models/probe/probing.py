"""A model's traits: the best layout and passes under which its stand-in gives what its untouched forward does."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugtune.models.backbone import TransformersBackbone
from snugtune.models.experts import expert_modules, has_own_experts
from snugtune.models.hub import quiet_libraries
from snugtune.models.passes.attention import set_attention
from snugtune.models.passes.attention_block import AttentionBlock
from snugtune.models.passes.elementwise import Embedding
from snugtune.models.passes.feed_forward import FeedForward
from snugtune.models.probe.deepening import deepened
from snugtune.models.probe.examples import Examples
from snugtune.models.probe.finding import apparent_traits
from snugtune.models.probe.head import head_formula
from snugtune.models.probe.proofs import agree
from snugtune.models.probe.stand_in import stand_in
from snugtune.models.probe.thin_experts import unread_experts
from snugtune.models.runtime import Runtime
from snugtune.models.source import ModelSource
from snugtune.models.t5 import T5_TYPES, t5_traits
from snugtune.models.targets import is_plain_linear, linear_layers, matches, transformer_layers
from snugtune.models.traits import Traits
from snugtune.ops.device import Device
from snugtune.ops.dropout import MaskPool
from snugtune.ops.loss import Head
from snugtune.ops.matmul import Matmul
from snugtune.spec.errors import cause_of
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup

# Rounding grows through many layers. A leak is looked for apart, where it cannot hide behind that.
_TOLERANCE, _LEAK_TOLERANCE = 2e-3, 2e-5

_known: dict[str, Traits] = {}


def traits_of(source: ModelSource) -> Traits:
    if "traits" not in vars(source):
        key = source.saved_dtype + source.config.to_json_string(use_diff=False).replace(
            json.dumps(source.name), ""
        )
        if key not in _known:
            with torch.random.fork_rng([]), torch.no_grad(), quiet_libraries():
                torch.default_generator.manual_seed(0)
                _known[key] = _traits(source)
        vars(source)["traits"] = _known[key]
    return vars(source)["traits"]


def traits_by_kind(source: ModelSource) -> Traits:
    """Quicker than `traits_of`, since a layer of each kind stands for the others. Nothing is computed by these."""
    is_shallow = source.layer_count <= (
        source.shallow.layer_count if source.is_cut else 2 * source.kinds_of_layer
    )
    if is_shallow or source.config.model_type in T5_TYPES:
        return traits_of(source)
    if "traits_by_kind" not in vars(source):
        shallow = source.shallow
        few = traits_of(shallow)
        traits = few if few.path == "stock" else deepened(few, shallow, source)
        vars(source)["traits_by_kind"] = _with_projections(traits) if traits else traits_of(source)
    return vars(source)["traits_by_kind"]


def traits_at(source: ModelSource, max_length: int) -> Traits:
    """For planning a run on examples of up to this many tokens."""
    config = source.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        changes_after = {"dynamic": "max_position_embeddings", "longrope": "original_max_position_embeddings"}
        key = changes_after.get(each.get("rope_type", ""))
        if key and max_length > (limit := each.get(key) or getattr(config, key, None) or max_length):
            reason = f"past {limit} tokens its rotary frequencies depend on the other examples in the batch"
            return Traits("stock", {"packing": reason}, has_experts=traits_by_kind(source).has_experts)
    return traits_by_kind(source)


def _traits(source: ModelSource) -> Traits:
    skeleton = source.outline
    if source.config.model_type in T5_TYPES:
        return t5_traits(skeleton)
    if has_own_experts(skeleton):
        reason = "its experts do not use transformers' experts interface"
        return Traits("stock", {"packing": reason}, has_experts=True)
    return replace(_probed_traits(source, skeleton), has_experts=bool(expert_modules(skeleton)))


def _probed_traits(source: ModelSource, skeleton: Any) -> Traits:
    if reason := _why_only_stock(skeleton):
        return Traits("stock", {"packing": reason})
    try:
        traits = _probed(stand_in(source))
    except Exception as error:
        return Traits(
            "stock",
            {"packing": f"its forward pass fails in a test with random weights ({cause_of(error, 120)})"},
        )
    # Gemma and its kin scale their embedding up, and T5's kin have linear layers that transformers keeps in fp32.
    is_scaled = any(isinstance(each, Embedding) and each.scale > 2 for each in traits.formulas.values())
    wide = tuple(skeleton._keep_in_fp32_modules or ())
    overflows = (is_scaled and not source.is_seq2seq) or any(
        matches(name, wide) for name in linear_layers(skeleton)
    )
    return _with_projections(replace(traits, overflows=overflows and source.saved_dtype != "fp16"))


def _with_projections(traits: Traits) -> Traits:
    return replace(
        traits,
        joined=tuple(group for group in _projections(traits, AttentionBlock | FeedForward) if len(group) > 1),
        narrow=frozenset(name for group in _projections(traits, AttentionBlock) for name in group),
    )


def _why_only_stock(model: Any) -> str | None:
    if not isinstance(head := model.get_output_embeddings(), nn.Linear) or not transformer_layers(model):
        return "it has no stack of layers with a linear head"
    kinds = {type(each): each for each in (head, *linear_layers(model).values()) if type(each) is not Conv1D}
    unusual = [kind.__name__ for kind, each in kinds.items() if not is_plain_linear(each)]
    return f"its {unusual[0]} does more than a linear layer" if unusual else None


def _probed(model: Any) -> Traits:
    device = Device("cpu")
    runtime = Runtime(Job(model="stand-in"), Setup(), device, Matmul(), MaskPool(device), torch.float32)
    examples = Examples(model)
    built = set(model.modules())
    set_attention(model, "eager")
    head = head_formula(model, lambda: examples.logits(examples.first))
    if set(model.modules()) != built:
        return Traits("stock", {"packing": "it rebuilds its layers to suit the length of an input"})
    apparent = apparent_traits(model, examples, runtime)
    *others, last = examples.batch.each_alone()
    alone = [examples.states(each, head is not None) for each in others]
    with examples.layer_results() as of_last:
        alone.append(examples.states(last, head is not None))
    is_causal = model.config.is_encoder_decoder or agree(
        examples.states(examples.with_other_ending(), head is not None), alone[0], _LEAK_TOLERANCE
    )
    apparent = replace(apparent, head=head, is_causal=is_causal, start_id=_start_id(model))
    if expert_modules(model):
        apparent = replace(apparent, unread_experts=unread_experts(model, lambda: examples.logits(last)))
    skipped = dict(apparent.skipped)
    if head is None:
        skipped["loss"] = skipped["packing"] = (
            "it changes its logits after the output layer in a way that snugtune does not know"
        )
    for traits in _attempts(apparent, can_pack="packing" not in skipped):
        if (failure := _failure(model, runtime, traits, examples, torch.cat(alone), of_last)) is None:
            reasons = {name: why for name, why in skipped.items() if traits.path != "fast"}
            return replace(traits, skipped=reasons)
        skipped.setdefault("packing" if traits.path == "fast" else "padding", failure)
    return Traits("stock", {"packing": f"even for one example, {failure}"})


def _attempts(apparent: Traits, can_pack: bool) -> Iterator[Traits]:
    """From the quickest to the most careful."""
    if can_pack:
        yield apparent
        yield replace(apparent, layout="regrouped")
    formulas = {
        name: each for name, each in apparent.formulas.items() if not isinstance(each, AttentionBlock)
    }
    padded = replace(apparent, path="padded", layout="padded", formulas=formulas)
    if apparent.needs and apparent.needs.is_causal:
        yield padded
    padded = replace(padded, needs=None, attention={})
    yield padded
    yield replace(padded, layout="single")


def _failure(
    model: Any,
    runtime: Runtime,
    traits: Traits,
    examples: Examples,
    expected_TD: Tensor,
    of_last: dict[str, Tensor],
) -> str | None:
    """`of_last` has what each layer gives for the last example alone."""
    head = Head(model, traits.head, None, runtime.matmul, 1)
    vars(head)["product"] = model.get_output_embeddings().forward
    backbone = TransformersBackbone(model, runtime, traits, head).eval()
    how = "packed" if traits.path == "fast" else "padded"
    try:
        with examples.layer_results() as results:
            states_TD = backbone(examples.batch)
        changed, kept = examples.with_other_neighbours()
        if not agree(backbone(changed)[kept], states_TD[kept], _LEAK_TOLERANCE):
            return f"a layer of an unknown kind carries one {how} example into the next"
        if agree(states_TD, expected_TD, _TOLERANCE) and (
            how == "padded" or _each_layer_agrees(results, of_last, traits)
        ):
            return None
        return f"{how} examples give different results from the same examples run one at a time"
    except Exception as error:
        return f"its forward fails on {how} examples ({cause_of(error, 120)})"
    finally:
        backbone.passes.remove()


def _each_layer_agrees(packed: dict[str, Tensor], alone: dict[str, Tensor], traits: Traits) -> bool:
    """A deep stand-in can forget a wrong position by its end. The last layer may skip untrained tokens."""
    is_cut = traits.is_causal and "source" not in traits.streams.values()
    for name in list(alone)[:-1]:
        length = alone[name].shape[-2] - is_cut
        if not agree(packed[name][..., -length:, :], alone[name][..., :length, :], _TOLERANCE):
            return False
    return True


def _start_id(model: Any) -> int | None:
    if not model.config.is_encoder_decoder:
        return None
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.config.decoder_start_token_id
    starts = model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([[5, 6], [5, 7]]))[:, 0].tolist()
    return starts[0] if starts[0] == starts[1] else None


def _projections(traits: Traits, kinds: Any) -> list[tuple[str, ...]]:
    return [
        tuple(f"{name}.{each}" for each in formula.projections)
        for name, formula in traits.formulas.items()
        if isinstance(formula, kinds)
    ]

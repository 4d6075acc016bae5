"""From one watched forward pass to the traits that the model seems to have. `probing` then puts them to the test."""

import contextlib
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.models.experts import expert_modules
from snugtune.models.passes.attention import set_attention
from snugtune.models.passes.elementwise import PooledDropout
from snugtune.models.passes.feed_forward import FeedForward
from snugtune.models.passes.mixer_block import MixerBlock
from snugtune.models.passes.mixers import is_delta_rule
from snugtune.models.probe import observing
from snugtune.models.probe.examples import Examples
from snugtune.models.probe.mixing import attention_site, prove_attention_block, prove_mixer
from snugtune.models.probe.observing import Call, Reads, observed
from snugtune.models.probe.proofs import TokenWiseProver, agree
from snugtune.models.probe.stand_in import ThinLinear
from snugtune.models.runtime import Runtime
from snugtune.models.targets import transformer_layers
from snugtune.models.traits import AttentionNeeds, AttentionSite, Formula, Traits


def apparent_traits(model: Any, examples: Examples, runtime: Runtime) -> Traits:
    layers, head = transformer_layers(model), model.get_output_embeddings()
    linears = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, ThinLinear) and each is not head
    }
    set_attention(model, observing.IMPLEMENTATION)
    # Only the layers are in training, since the stack around them might skip some.
    for layer in layers.values():
        layer.train()
    try:
        with observed(model) as outer, Reads() as reads:
            examples.logits(examples.first)
        read_directly = frozenset(name for name, each in linears.items() if each.weight in reads.parameters)
        calls = list(outer.children[0].walk())
        for name in read_directly:
            linears[name].is_thin = False
        formulas = _formulas(calls, runtime)
    finally:
        observing.forget_masks()
        set_attention(model.eval(), "eager")
    layer_calls = [call for call in calls if call.name in layers]
    lengths = {call.name: call.given[call.hidden_at].shape[1] for call in layer_calls}
    sites, why_not = _sites(calls, examples)
    mixing = {
        each.module
        for call in calls
        if isinstance(formulas.get(call.name), MixerBlock)
        for each in call.walk()
    }
    if not sites and not why_not and not mixing:
        why_not = "it neither uses transformers' attention interface nor has a known mixer"
    skipped = {"attention": why_not, "packing": why_not} if why_not else {}
    # No short example shows what such a module does further along, so it keeps its own forward.
    counting = {
        module for module, lengths in reads.ranges.items() if lengths & examples.streams.keys()
    } - mixing
    around = {call.name for call in calls if any(each.module in counting for each in call.walk())}
    formulas = {name: each for name, each in formulas.items() if name not in around}
    if around & layers.keys():
        skipped.setdefault(
            "packing",
            "its layers number the positions themselves, and so cannot restart them at each example",
        )
    uncalled = linears.keys() - {each.name for each in calls}
    called = {each.module.weight for each in calls if each.name in linears} | {
        model.get_output_embeddings().weight,
        *(each for module in expert_modules(model).values() for each in module.parameters()),
    }
    return Traits(
        "fast",
        skipped,
        needs=_needs(list(sites.values())),
        attention=sites,
        formulas=formulas | _endings(layer_calls, formulas),
        has_mixers=bool(mixing),
        has_delta_rule=any(
            isinstance(each, MixerBlock) and is_delta_rule(each.formula) for each in formulas.values()
        ),
        never_called=frozenset(name for name in uncalled if name.rpartition(".")[0] in formulas),
        streams={name: examples.streams.get(lengths.get(name, -1), "target") for name in layers},
        read_directly=read_directly,
        has_idle_parameters=not set(model.parameters()) <= reads.parameters | called
        or any("layerdrop" in key and value for key, value in vars(model.config).items()),
    )


def _formulas(calls: list[Call], runtime: Runtime) -> dict[str, Formula]:
    found: dict[str, Formula] = {}
    prover, counts = TokenWiseProver(runtime), Counter(call.name for call in calls)
    for call in {call.name: call for call in calls}.values():
        formula: Formula | None = None
        if (
            isinstance(found.get(call.name.rpartition(".")[0]), FeedForward)
            and type(call.module) is not nn.Dropout
        ):
            continue
        # A module that cannot be called apart from its model is left as it is.
        with contextlib.suppress(Exception):
            if type(call.module) is nn.Dropout:
                formula = PooledDropout() if 0 < call.module.p < 1 and counts[call.name] == 1 else None
            elif call.attended:
                formula = prove_attention_block(call, runtime)
            else:
                formula = prove_mixer(call, runtime) or prover.prove(call)
        if formula is not None:
            found[call.name] = formula
    return found


def _endings(layer_calls: list[Call], formulas: dict[str, Formula]) -> dict[str, Formula]:
    """The feed-forwards whose result their layer does nothing with but add it to the stream."""
    found: dict[str, Formula] = {}
    is_looped = len({each.name for each in layer_calls}) < len(layer_calls)
    for layer in layer_calls:
        last = layer.children[-1] if layer.children else layer
        if isinstance(formula := formulas.get(last.name), FeedForward):
            inputs = (each.args[0] for each in layer.children if each.args)
            streams = (
                each for each in inputs if isinstance(each, Tensor) and each.shape == last.output.shape
            )
            if any(agree(torch.add(each, last.output), layer.result) for each in streams):
                ends_model = layer is layer_calls[-1] and not is_looped
                found[last.name] = replace(formula, ends_layer=True, ends_model=ends_model)
    return found


def _sites(calls: list[Call], examples: Examples) -> tuple[dict[str, AttentionSite], str | None]:
    sites: dict[str, AttentionSite] = {}
    for call in calls:
        if call.attended:
            site = attention_site(call, examples.streams)
            if isinstance(site, str):
                return {}, site
            if sites.setdefault(call.name, site) != site:
                return {}, "one attention module serves several masks"
    return sites, None


def _needs(sites: list[AttentionSite]) -> AttentionNeeds | None:
    if not sites:
        return None
    return AttentionNeeds(
        max(each.head_size for each in sites),
        max(each.dropout for each in sites),
        soft_cap=any(each.soft_cap for each in sites),
        sinks=any(each.sinks for each in sites),
        window=any(each.reach.window for each in sites),
        is_causal=all(each.reach.causal for each in sites),
    )

"""Our experts layer behind transformers' experts interface, and adapters for it and for routers."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from snugtune.models.experts import expert_modules
from snugtune.models.passes.context import current
from snugtune.models.passes.linear import first_adapter_values
from snugtune.models.runtime import Runtime
from snugtune.models.targets import adapted_parameters
from snugtune.ops.experts.layer import Experts
from snugtune.ops.experts.stack import Stack
from snugtune.ops.linear import Adapter

_IMPLEMENTATION = "snugtune"


class ParameterAdapter(Adapter):
    """Of a weight that belongs to no linear layer. PEFT allows it no dropout, and saves it under `key`."""

    def __init__(self, key: str, shape: tuple[int, int], rank: int, runtime: Runtime) -> None:
        """`shape` is (out, in), and `rank` counts that of all a stack's experts."""
        job, device = runtime.job, runtime.device
        down_RI = first_adapter_values(key, (rank, shape[1]), job.seed, device)
        up_OR = device.empty((shape[0], rank), torch.float32).zero_()
        super().__init__(down_RI, up_OR, job.lora_scale, runtime.dropout(0.0))
        self.key = key


def swap_experts(model: Any, runtime: Runtime, unread: Collection[str] = ()) -> dict[str, Stack]:
    """Each module gets our layer as its child `ours`. Gives the stacks, by the names of their weights."""
    matmul = runtime.stream_matmul
    stacks: dict[str, Stack] = {}
    for name, module in expert_modules(model).items():
        up, down = Stack(module, "gate_up_proj" if module.has_gate else "up_proj"), Stack(module, "down_proj")
        activation = module._apply_gate if module.has_gate else module.act_fn
        module.ours = Experts(up, down, activation, matmul, runtime.setup.experts, runtime.setup.names_a_card)
        module.is_unread = name in unread
        module.config._experts_implementation = _IMPLEMENTATION
        stacks |= {f"{name}.{each.name}": each for each in (up, down)}
    return stacks


def keep_hidden_states(layers: list[nn.Module], runtime: Runtime) -> None:
    """In the loop, products take the time. In grouped ones, copying the weights does, and rows are padded."""
    for index, layer in enumerate(layers if runtime.setup.experts == "loop" else ()):
        for owner in (each for each in layer.modules() if isinstance(each._modules.get("ours"), Experts)):
            is_skipped = owner.is_unread and index < runtime.setup.checkpointed_layers
            owner.get_submodule("ours").keeps_hidden = not is_skipped  # type: ignore[assignment]


def parameter_adapters(model: Any, runtime: Runtime) -> dict[str, ParameterAdapter]:
    """For a skeleton, by the names of the weights that they adapt."""
    job, made = runtime.job, {}
    targets = job.targets or () if job.method == "lora" else ()
    for name, (key, count, shape) in adapted_parameters(model, targets).items():
        rank = job.rank if count is None else count * (job.expert_rank or 0)
        assert rank
        made[name] = ParameterAdapter(key, shape, rank, runtime)
    return made


def attach_adapters(model: Any, adapters: dict[str, ParameterAdapter], stacks: dict[str, Stack]) -> None:
    for name, adapter in adapters.items():
        if name in stacks:
            stacks[name].adapter = adapter
        else:
            _adapt_router(model.get_submodule(name.removesuffix(".weight")), adapter)


def _adapt_router(router: Any, adapter: ParameterAdapter) -> None:
    """Its own code multiplies by the weight, which is small, so for the length of a call that is an adapted copy."""
    own = router.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        weight = router._parameters["weight"]
        adapted = torch.addmm(
            weight.float(), adapter.up_OR.float(), adapter.down_RI.float(), alpha=adapter.scale
        )
        router._parameters["weight"] = adapted.to(weight.dtype)
        try:
            return own(*args, **kwargs)
        finally:
            router._parameters["weight"] = weight

    router.adapter, router.forward = adapter, forward


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not getattr(module, "has_post_expert_norm", False):
        context = current()
        is_unread = bool(context and context.is_replaying and module.is_unread)
        return module.ours(hidden_states, top_k_index, top_k_weights, is_unread)
    # Each slot's result is needed by itself, so each goes in as a token with one expert.
    experts_S1, x_SD = top_k_index.reshape(-1, 1), hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    y_SD = module.ours(x_SD, experts_S1, torch.ones_like(experts_S1, dtype=x_SD.dtype))
    y_TKD = module._apply_post_expert_norm(y_SD, experts_S1[:, 0]).unflatten(0, top_k_index.shape)
    return (y_TKD * top_k_weights[..., None]).sum(1).to(y_SD.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)

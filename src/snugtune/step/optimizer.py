"""Applying gradients to weights, whichever rule is used and however the weights are stored."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.models.network import Network
from snugtune.models.targets import matches
from snugtune.ops.device import TORCH_DTYPES
from snugtune.ops.labels import labelled
from snugtune.ops.linear import Linear
from snugtune.step.galore import Galore
from snugtune.step.rules import BETAS, EPSILON, MOMENTS, AdamW, Rule, State, rule_named

# A larger weight is updated some rows at a time, which bounds the fp32 copies that an update makes.
_PIECE = 2**23
# An encoder-decoder's new rows start near their place, and at their whole gain one step would move a logit by tens.
_STARTED_ROWS_RATIO = 0.05


class Optimizer:
    def __init__(self, network: Network, parameters: list[nn.Parameter]) -> None:
        job, setup = network.runtime.job, network.runtime.setup
        self.parameters = parameters
        self.states: dict[Any, Any] = {}
        self._weight_decay = job.weight_decay
        self._rule = rule_named(setup.optimizer, network.runtime.device)
        self._moment_dtype = TORCH_DTYPES[setup.adapter_storage]
        self._ratios = _rate_ratios(network, parameters)
        self._projected: dict[Tensor, Rule] = {}
        if job.method == "galore":
            assert job.rank and job.targets
            for name, module in network.model.named_modules():
                if (
                    isinstance(module, Linear)
                    and module.plain_weight is not None
                    and matches(name, job.targets)
                ):
                    self._projected[module.weight] = Galore(self._rule, job.rank)

    @torch.no_grad()
    def update(self, parameters: list[nn.Parameter], lr: float) -> None:
        """Uses these parameters' gradients, and frees them."""
        together: dict[tuple[float, float], list[Any]] = {}
        with labelled("optimizer"):
            for parameter in parameters:
                fusable = isinstance(self._rule, AdamW) and parameter not in self._projected
                if fusable and parameter.dtype == torch.float32:
                    together.setdefault((self._decay(parameter), self._ratio(parameter)), []).append(
                        parameter
                    )
                else:
                    self._update_alone(parameter, lr * self._ratio(parameter))
                    parameter.grad = None
            for (decay, ratio), group in together.items():
                states = [self.states.setdefault(parameter, {}) for parameter in group]
                self._rule.update(group, [parameter.grad for parameter in group], states, lr * ratio, decay)
                for parameter in group:
                    parameter.grad = None

    def state_tensors(self) -> Iterator[Tensor]:
        pending = list(self.states.values())
        while pending:
            item = pending.pop()
            if isinstance(item, dict):
                pending += item.values()
            elif isinstance(item, Tensor):
                yield item

    def torch_groups(self) -> list[dict[str, Any]]:
        """In the form that torch's optimizers take, for `set_rate`."""
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.parameters:
            groups.setdefault((self._decay(parameter), self._ratio(parameter)), []).append(parameter)
        return [
            {"params": members, "weight_decay": decay, "lr_ratio": ratio}
            for (decay, ratio), members in groups.items()
        ]

    def _decay(self, parameter: Tensor) -> float:
        """Norms and biases do not decay. ZeRO-3 leaves a parameter empty, and keeps its shape beside it."""
        return self._weight_decay if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 else 0.0

    def _ratio(self, parameter: Tensor) -> float:
        return self._ratios.get(id(parameter), 1.0)

    def _update_alone(self, parameter: nn.Parameter, lr: float) -> None:
        assert parameter.grad is not None
        rule = self._projected.get(parameter, self._rule)
        rows = len(parameter) if rule is not self._rule else _PIECE // math.prod(parameter.shape[1:])
        pieces, grads = parameter.split(max(1, rows)), parameter.grad.split(max(1, rows))
        states = self._states_of_pieces(parameter, rule, [len(piece) for piece in pieces])
        for piece, grad, state in zip(pieces, grads, states, strict=True):
            value, moments = piece.float(), {key: state[key].float() for key in MOMENTS if key in state}
            wide_state = state | moments if isinstance(rule, AdamW) else state
            rule.update([value], [grad.float()], [wide_state], lr, self._decay(parameter))
            for held, wide in ((piece, value), *((state[key], wide) for key, wide in moments.items())):
                if held is not wide:
                    held.copy_(round_stochastically(wide))

    def _states_of_pieces(self, parameter: nn.Parameter, rule: Rule, rows: list[int]) -> list[State]:
        state = self.states.setdefault(parameter, {})
        if not isinstance(rule, AdamW):
            return [state.setdefault(index, {}) for index in range(len(rows))]
        # Views of one state for the whole weight, which any engine can take over from a checkpoint.
        rule.start(parameter, state, self._moment_dtype)
        steps = [state["step"], *(state["step"].clone() for _ in rows[1:])]
        columns = zip(*(state[key].split(rows) for key in MOMENTS), steps, strict=True)
        return [dict(zip((*MOMENTS, "step"), column, strict=True)) for column in columns]


class TorchAdamW(Optimizer):
    """The stock path's optimizer, whose state has the weights' dtype."""

    def __init__(self, network: Network, parameters: list[nn.Parameter]) -> None:
        super().__init__(network, parameters)
        kernel = {"fused": True} if network.runtime.setup.fused_optimizer else {"foreach": True}
        self._optimizer = torch.optim.AdamW(self.torch_groups(), betas=BETAS, eps=EPSILON, **kernel)
        self.states = self._optimizer.state

    def update(self, parameters: list[nn.Parameter], lr: float) -> None:
        set_rate(self._optimizer, lr)
        with labelled("optimizer"):
            self._optimizer.step()
        self._optimizer.zero_grad()


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"]


def _rate_ratios(network: Network, parameters: list[nn.Parameter]) -> dict[int, float]:
    """By id, the parameters whose rate is a multiple of the job's. They may be shards, in the network's order."""
    ratios: dict[int, float] = {}
    if ratio := network.runtime.job.lora_plus:
        # LoRA's B and DoRA's magnitudes, as in PEFT.
        quicker = *(up for _, up in network.adapters().values()), *network.magnitudes().values()
        ratios = dict.fromkeys(map(id, quicker), ratio)
    if network.new_rows is not None and network.model.config.is_encoder_decoder:
        ratios[id(network.new_rows.change_ND)] = _STARTED_ROWS_RATIO
    trained = (id(each) for each in network.parameters() if each.requires_grad)
    return {id(given): ratios[own] for given, own in zip(parameters, trained, strict=True) if own in ratios}


def round_stochastically(value: Tensor) -> Tensor:
    """Overwrites fp32 with numbers that bf16 holds exactly, up or down at random and right on average.

    Rounding to the nearest would lose every update below 0.2% of its weight, which is most of them.
    """
    noise = value.new_empty(-(-value.numel() // 2), dtype=torch.int64).random_(-(2**63), None)
    low_bits = noise.view(torch.int32)[: value.numel()].bitwise_and_(0xFFFF)
    value.view(torch.int32).add_(low_bits.view(value.shape)).bitwise_and_(-0x10000)
    return value

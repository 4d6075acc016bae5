"""One projection of every expert: a stack of weights, with a LoRA adapter computed beside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.ops.experts.routing import Group
from snugtune.ops.formats import Format, Plain
from snugtune.ops.linear import Adapter
from snugtune.ops.matmul import Matmul

# Called once in each pass through a layer. Its result gives the parts of a group's weights.
Fetch = Callable[[], Callable[[Group], list[Tensor]]]


def from_stacks(parts: Callable[[], list[Tensor]]) -> Fetch:
    """For parts that hold every expert."""

    def fetch() -> Callable[[Group], list[Tensor]]:
        stacked = parts()
        return lambda group: list(map(group.of, stacked))

    return fetch


class Stack(nn.Module):
    """Its weight and bias stay parameters of transformers' module, so that they keep their published names.

    The adapter is laid out as PEFT's: `down_RI` is (experts x rank, in), and `up_OR` is (out, rank x experts).
    """

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__()
        self._owner, self.name = (owner,), name
        self.transposed = bool(owner.is_transposed)
        self.count, *sides = self.weight.shape
        self.out_features, self.in_features = sides[::-1] if self.transposed else sides
        self.adapter: Adapter | None = None
        self.packed: nn.ParameterList | None = None
        self._elsewhere: tuple[Format, Fetch] | None = None

    @property
    def weight(self) -> Tensor:
        return getattr(self._owner[0], self.name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self._owner[0], f"{self.name}_bias") if self._owner[0].has_bias else None

    @property
    def plain_weight(self) -> Tensor | None:
        """None where the weight is kept elsewhere."""
        return self.weight if self._elsewhere is None else None

    def keep_parts_elsewhere(self, format: Format, fetch: Fetch, like: Tensor) -> None:
        """For a quantized or streamed stack. `like` is empty, and stays for models that ask for a dtype."""
        self._elsewhere = format, fetch
        delattr(self._owner[0], self.name)
        self._owner[0].register_buffer(self.name, like, persistent=False)

    def fetch(self) -> Callable[[Group, torch.dtype], Tensor]:
        """Waits for a streamed stack. The result gives the weight of a group's expert, or of each of its blocks."""
        format, fetch = self._elsewhere or (Plain(self.weight.dtype), from_stacks(lambda: [self.weight]))
        parts_of = fetch()
        sides = (self.out_features, self.in_features)[:: -1 if self.transposed else 1]

        def weight_OI(group: Group, dtype: torch.dtype) -> Tensor:
            weight = format.decode(parts_of(group), (*group.slots.shape[:-1], *sides), dtype)
            return weight.mT if self.transposed else weight

        return weight_OI

    def trainable(self) -> tuple[Tensor | None, ...]:
        """In the order of `Products.gradients`."""
        pair = (self.adapter.down_RI, self.adapter.up_OR) if self.adapter else (None, None)
        return self.plain_weight, self.bias, *pair


class Products:
    """A stack during one forward or backward pass. Inputs are rows, or blocks of rows."""

    def __init__(self, stack: Stack, matmul: Matmul, needs: tuple[bool, ...] = (False,) * 4) -> None:
        """`needs` says which of the stack's trainable tensors get a gradient."""
        self._stack, self._matmul, dtype = stack, matmul, matmul.outer_dtype
        self._weight_OI = stack.fetch()
        self.bias_EO = None if stack.bias is None else stack.bias.to(dtype)
        self._pair: tuple[Tensor, Tensor] | None = None
        if adapter := stack.adapter:
            up_ERO = adapter.up_OR.view(stack.out_features, -1, stack.count).permute(2, 1, 0)
            self._pair = (
                adapter.down_RI.view(stack.count, -1, stack.in_features).to(dtype),
                (up_ERO * adapter.scale).to(dtype).contiguous(),
            )
        self._dweight, self._dbias_EO, self._ddown_ERI, self._dup_ERO = (
            torch.zeros_like(like, dtype=like.dtype if place == 0 else torch.float32)
            if like is not None and needs[place]
            else None
            for place, like in enumerate((stack.plain_weight, stack.bias, *(self._pair or (None, None))))
        )

    def weight_OI(self, group: Group) -> Tensor:
        return self._weight_OI(group, self._matmul.dtype)

    def forward(self, group: Group, x_I: Tensor, weight_OI: Tensor, share_1: Tensor | None = None) -> Tensor:
        """`share_1` is what the input has been multiplied by, as the bias must be too."""
        if self._pair is None:
            y_O = self._matmul.by_weight(x_I, weight_OI.mT)
        else:
            down_RI, up_RO = map(group.of, self._pair)
            y_O = self._matmul.plus_low_rank(x_I, weight_OI.mT, x_I @ down_RI.mT, up_RO, 1.0)
        if self.bias_EO is None:
            return y_O
        bias_1O = group.of(self.bias_EO).unsqueeze(-2)
        return y_O.add_(bias_1O) if share_1 is None else y_O.addcmul_(bias_1O, share_1)

    def backward(
        self, group: Group, x_I: Tensor, dy_O: Tensor, weight_OI: Tensor, share_1: Tensor | None = None
    ) -> Tensor:
        """Gives the input's gradient, and adds to the stack's own."""
        if self._dweight is not None:
            sides = (x_I, dy_O) if self._stack.transposed else (dy_O, x_I)
            _add(self._dweight, group, self._matmul.over_tokens(*sides))
        if self._dbias_EO is not None:
            _add(self._dbias_EO, group, (dy_O if share_1 is None else dy_O * share_1).sum(-2))
        if self._pair is None:
            return self._matmul.by_weight(dy_O, weight_OI)
        down_RI, up_RO = map(group.of, self._pair)
        dlow_R = dy_O @ up_RO.mT
        if self._ddown_ERI is not None and self._dup_ERO is not None:
            _add(self._ddown_ERI, group, dlow_R.mT @ x_I)
            _add(self._dup_ERO, group, (x_I @ down_RI.mT).mT @ dy_O)
        return self._matmul.plus_low_rank(dy_O, weight_OI, dlow_R, down_RI, 1.0)

    def gradients(self) -> tuple[Tensor | None, ...]:
        adapter, ddown_RI, dup_OR = self._stack.adapter, None, None
        if adapter and self._ddown_ERI is not None and self._dup_ERO is not None:
            ddown_RI = self._ddown_ERI.flatten(0, 1)
            dup_OR = self._dup_ERO.mul_(adapter.scale).permute(2, 1, 0).contiguous().flatten(1)
        return self._dweight, self._dbias_EO, ddown_RI, dup_OR


def _add(total: Tensor, group: Group, part: Tensor) -> None:
    if isinstance(group.experts, int):
        total[group.experts].add_(part)
        return
    # Blocks may share an expert. `index_add_` would sum them in an order that differs from run to run.
    is_its_EG = torch.arange(len(total), device=total.device)[:, None] == group.experts
    total.flatten(1).addmm_(is_its_EG.to(total.dtype), part.flatten(1).to(total.dtype))

"""A model's tensors with an adapter folded in, each made a piece at a time while it is being written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugtune.models.adapter import SavedAdapter
from snugtune.models.experts import expert_stacks
from snugtune.models.hub import DOWNLOAD_AGAIN
from snugtune.models.passes.linear import movable_layers
from snugtune.models.probe.probing import traits_by_kind
from snugtune.models.targets import linear_layers
from snugtune.models.weights.checkpoint import Checkpoint, Entry
from snugtune.models.weights.named import Weights, names_by_tensor
from snugtune.models.weights.precision import TensorDtypes
from snugtune.models.weights.publishing import Writable, published
from snugtune.models.weights.quantizing import Quantizer
from snugtune.models.weights.stored import Pieces, Stored, pieces
from snugtune.ops.linear import LEAST_LENGTH
from snugtune.spec.errors import InputError


@dataclass(frozen=True)
class Merged:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Pieces]
    # Two matrices whose product is added.
    change: Callable[[], tuple[Tensor, Tensor]] | None = None
    # A buffer may hold infinite bounds.
    must_be_finite: bool = True
    # DoRA's length for each output, which is a row or, in a transposed weight, a column.
    magnitude: Callable[[], Tensor] | None = None
    is_transposed: bool = False

    def pieces(self) -> Iterator[Tensor]:
        factor = self._dora_factor(self.magnitude()) if self.magnitude else None
        for span, piece in self._changed():
            if factor is not None:
                piece = piece * factor.expand(self.shape)[span]
            cast = piece.to(self.dtype).contiguous()
            if self.must_be_finite and not cast.isfinite().all():
                fix = "Add: --dtype fp32" if piece.isfinite().all() else DOWNLOAD_AGAIN
                raise InputError(f"{self.name} holds numbers that are not finite in {self.dtype}.", fix)
            yield cast

    def _changed(self) -> Pieces:
        pair = self.change and self.change()
        for span, piece in self.read():
            yield span, torch.addmm(piece.float(), pair[0][span], pair[1]) if pair else piece

    def _dora_factor(self, magnitude_O: Tensor) -> Tensor:
        """It takes a pass of its own, since a column runs through all the pieces."""
        sums = [piece.square().sum(0 if self.is_transposed else 1) for _, piece in self._changed()]
        squares_O = torch.stack(sums).sum(0) if self.is_transposed else torch.cat(sums)
        factor_O = magnitude_O / squares_O.sqrt().clamp_min(LEAST_LENGTH)
        return factor_O[None] if self.is_transposed else factor_O[:, None]


@dataclass(frozen=True)
class _MergedStack:
    """Made one expert at a time."""

    stored: Stored
    dtype: torch.dtype
    # From the stack and an expert's number, to the matrix that training saw.
    matrix: Callable[[Stored, int], Tensor]
    change: Callable[[], tuple[Tensor, Tensor]] | None
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def pieces(self) -> Iterator[Tensor]:
        # A copy, so that a stack which had to be converted whole is freed once it is written.
        own = replace(self, stored=replace(self.stored))
        return (piece for expert in range(self.shape[0]) for piece in own._rows(expert, slice(None)).pieces())

    def as_published(self) -> Iterator[tuple[str, Writable]]:
        """For files that have tensors of their own for each expert."""
        for expert in range(self.shape[0]):
            start = 0
            for matrix in self.stored.matrices(expert):
                yield matrix.name, self._rows(expert, slice(start, start := start + matrix.shape[0]))

    def _rows(self, expert: int, rows: slice) -> Merged:
        def read() -> Pieces:
            yield rows, self.matrix(self.stored, expert)[rows]

        change = self.change and partial(_of_expert, self.change, self.shape[0], expert, self.is_transposed)
        shape = len(range(self.shape[1])[rows]), self.shape[2]
        return Merged(self.stored.name, shape, self.dtype, read, change)


def merged_tensors(
    base: Weights, adapter: SavedAdapter | None, dtype: torch.dtype, is_stock: bool
) -> dict[str, Writable]:
    """By their published names. Quantized layers start from the values that training saw."""
    model, linears, stacks = base.skeleton, linear_layers(base.skeleton), expert_stacks(base.skeleton)
    quantizer = Quantizer(base.source, base.quantize, base.stored)
    movable = movable_layers(model, traits_by_kind(base.source), is_stock) if base.quantize != "none" else []
    quantizable = {f"{name}.weight" for names in movable for name in names}
    adapter = adapter and adapter.on(model)
    keys = {f"{layer}.weight": layer for layer in adapter.layers(model)} if adapter else {}
    keys |= {name: each.key for name, each in adapter.parameters(model).items()} if adapter else {}
    state, dtypes = model.state_dict(keep_vars=True), TensorDtypes(base.source, model, dtype, False)
    tensors: dict[str, Writable] = {}
    by_expert: dict[str, Writable] = {}
    for names in names_by_tensor(model, state):
        # Layers that share a weight part ways with their adapters, and transformers then leaves them untied.
        for name in names[:1] if keys.keys().isdisjoint(names) else names:
            tensor, layer = state[name], name.rpartition(".")[0]
            shape, own_dtype = tuple(tensor.shape), dtypes.of_parameter(name, tensor)
            is_transposed = (
                model.get_submodule(layer).is_transposed
                if name in stacks
                else isinstance(linears.get(layer), Conv1D)
            )
            frozen = (
                quantizer.frozen(name, shape, is_transposed)
                if name in stacks or name in quantizable
                else None
            )
            stored = quantizer.stored(frozen) if frozen else base.stored.get(names, shape)
            change = (
                partial(_change, adapter, keys[name], is_transposed) if adapter and name in keys else None
            )
            if name in stacks:
                matrix = partial(quantizer.decoded, frozen) if frozen else Stored.expert
                stack = _MergedStack(stored, own_dtype, matrix, change, is_transposed)
                if stored.entry is None and stored.is_by_expert:
                    by_expert |= stack.as_published()
                else:
                    tensors[name] = stack
                continue
            read = partial(_whole, partial(quantizer.decoded, frozen, stored)) if frozen else stored.pieces
            is_dora = adapter and adapter.config.use_dora and name in keys
            magnitude = partial(adapter.magnitude, keys[name]) if adapter and is_dora else None
            is_finite = isinstance(tensor, nn.Parameter)
            tensors[name] = Merged(name, shape, own_dtype, read, change, is_finite, magnitude, is_transposed)
    head = f"{base.head_name}.weight"
    if adapter and (entry := adapter.entry(head)):
        tensors[head] = copied(head, adapter.checkpoint, entry, dtype)
    return published(base.stored, tensors) | by_expert


def has_own_head(base: Weights, adapter: SavedAdapter | None) -> bool:
    model = base.skeleton
    head = model.get_output_embeddings().weight
    is_tied = sum(each is head for _, each in model.named_parameters(remove_duplicate=False)) > 1
    return not is_tied or bool(adapter and adapter.on(model).entry(f"{base.head_name}.weight"))


def copied(name: str, checkpoint: Checkpoint, entry: Entry, dtype: torch.dtype) -> Merged:
    return Merged(name, entry.shape, dtype, partial(pieces, checkpoint, entry))


def _change(adapter: SavedAdapter, layer: str, is_transposed: bool) -> tuple[Tensor, Tensor]:
    down_RI, up_OR = adapter.pair(layer)
    up_OR = up_OR * (adapter.alpha / adapter.rank)
    return (down_RI.t(), up_OR.t()) if is_transposed else (up_OR, down_RI)


def _of_expert(
    change: Callable[[], tuple[Tensor, Tensor]], count: int, expert: int, is_transposed: bool
) -> tuple[Tensor, Tensor]:
    left, right = _latest(change)
    down_RI, up_OR = (left.t(), right.t()) if is_transposed else (right, left)
    down_RI, up_OR = down_RI.unflatten(0, (count, -1))[expert], up_OR[:, expert::count]
    return (down_RI.t(), up_OR.t()) if is_transposed else (up_OR, down_RI)


@lru_cache(1)
def _latest(change: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """A stack's adapter is read once for all its experts."""
    return change()


def _whole(make: Callable[[], Tensor]) -> Pieces:
    yield slice(None), make()

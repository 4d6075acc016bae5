"""Weights that stay off the device, and pass through two buffers on it: a layer at a time, or an expert."""

import functools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from snugtune.models.weights.quantizing import Frozen, Quantizer
from snugtune.models.weights.stored import Stored
from snugtune.ops.device import TORCH_DTYPES, Device
from snugtune.ops.experts.routing import Group
from snugtune.ops.experts.stack import Fetch, Stack, from_stacks
from snugtune.ops.formats import Plain
from snugtune.ops.linear import Linear
from snugtune.ops.stream import BufferLayout, LayerStream, from_files, from_ram, on_host, spilled
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Setup

Layers = list[list[tuple[Frozen, Linear | Stack]]]


class Streamer:
    def __init__(self, setup: Setup, device: Device, quantizer: Quantizer, has_values: bool) -> None:
        self._setup, self._device, self._quantizer, self._has_values = setup, device, quantizer, has_values
        self._storage = TORCH_DTYPES[setup.storage]
        self._is_made_here = setup.quantize != "none" and not quantizer.is_published
        # The buffers, and the layers that wait in RAM.
        self.on_device: list[Tensor] = []
        self.on_host: list[Tensor] = []
        # Of all that is streamed.
        self.size = 0

    def stream(self, layers: Layers) -> None:
        for by_expert, start in ((False, self._by_layer), (True, self._by_expert)):
            own = (
                [
                    each
                    for each in layer
                    if (self._setup.streams_by_expert and isinstance(each[1], Stack)) == by_expert
                ]
                for layer in layers
            )
            if chosen := [layer for layer in own if layer]:
                start(chosen)

    def _by_layer(self, layers: Layers) -> None:
        device, layouts = self._device, [BufferLayout() for _ in layers]
        places = [
            [(frozen, holder, layout.add(frozen.format.parts(frozen.shape))) for frozen, holder in layer]
            for layer, layout in zip(layers, layouts, strict=True)
        ]
        sizes = [layout.size for layout in layouts]
        self.size += sum(sizes)

        def read(index: int, buffer: Tensor) -> None:
            for frozen, _, numbers in places[index] if self._has_values else ():
                parts = layouts[index].views(buffer, numbers)
                if isinstance(frozen.format, Plain):
                    read_in_range(self._quantizer.stored(frozen), parts[0])
                else:
                    self._quantizer.fill(frozen, parts, device)

        def park(index: int) -> list[Tensor]:
            read(index, layer := buffers[0][: sizes[index]])
            return on_host(device, layer)

        buffers = self._buffers(max(sizes), min(2, self._setup.streamed_layers))
        if self._setup.stream_from == "ram" or device.is_traced:
            # A trace sees a read from disk as a transfer too, but holds no host memory for it.
            host = list(map(park, range(len(sizes))))
            self.on_host += [each for layer in host for each in layer if self._setup.stream_from == "ram"]
            load = from_ram(device, host)
        else:
            load = from_files(device, spilled(read, sizes) if self._is_made_here else read, sizes)
        stream = LayerStream(buffers, sizes, load)
        for index, layer in enumerate(places):
            for frozen, holder, numbers in layer:
                parts = partial(lambda i, n: layouts[i].views(stream.layer(i), n), index, numbers)
                detach_weight(frozen, holder, parts, device, self._storage)

    def _by_expert(self, layers: Layers) -> None:
        device, layouts = self._device, [BufferLayout() for _ in layers]
        places = [
            [
                (f, holder, layout.add([(shape[1:], kind) for shape, kind in f.format.parts(f.shape)]))
                for f, holder in layer
            ]
            for layer, layout in zip(layers, layouts, strict=True)
        ]
        units = [
            (index, expert) for index, layer in enumerate(layers) for expert in range(layer[0][0].shape[0])
        ]
        sizes = [layouts[index].size for index, _ in units]
        self.size += sum(sizes)
        # A stack that transformers converts as a whole is held while its layer is read, and then spilled.
        stored_of = functools.lru_cache(2)(self._quantizer.stored)

        def read(unit: int, buffer: Tensor) -> None:
            index, expert = units[unit]
            for frozen, _, numbers in places[index]:
                parts = layouts[index].views(buffer, numbers)
                if isinstance(frozen.format, Plain):
                    read_in_range(stored_of(frozen), parts[0], expert)
                else:
                    self._quantizer.fill_matrix(frozen, stored_of(frozen), expert, parts, device)

        buffers = self._buffers(max(sizes), 2)
        if not self._has_values:
            hosts = {size: [device.host_empty((size,), torch.uint8)] for size in set(sizes)}
            load = from_ram(device, [hosts[size] for size in sizes])
        else:
            is_converted = any(stored_of(frozen).make for layer in layers for frozen, _ in layer)
            load = from_files(
                device, spilled(read, sizes) if self._is_made_here or is_converted else read, sizes
            )
            stored_of.cache_clear()
        stream = LayerStream(buffers, sizes, load)

        def parts_of(index: int, first: int, numbers: range, group: Group) -> list[Tensor]:
            return layouts[index].views(stream.layer(first + int(group.experts)), numbers)

        for index, layer in enumerate(places):
            for frozen, stack, numbers in layer:
                assert isinstance(stack, Stack)
                of_group = partial(parts_of, index, units.index((index, 0)), numbers)
                _detach_stack(frozen, stack, partial(lambda each: each, of_group), device, self._storage)

    def _buffers(self, size: int, count: int) -> list[Tensor]:
        made = [self._device.empty((size,), torch.uint8) for _ in range(count)]
        self.on_device += made
        return made


def detach_weight(
    frozen: Frozen,
    holder: Linear | Stack,
    parts: Callable[[], list[Tensor]],
    device: Device,
    dtype: torch.dtype,
) -> None:
    """From now on, the holder decodes its weight from these parts whenever it needs it."""
    if isinstance(holder, Stack):
        _detach_stack(frozen, holder, from_stacks(parts), device, dtype)
        return
    holder.transposed = frozen.is_transposed and not frozen.is_turned
    holder.keep_weight_elsewhere(
        lambda wanted: frozen.format.decode(parts(), frozen.shape, wanted), device.torch
    )


def _detach_stack(frozen: Frozen, stack: Stack, fetch: Fetch, device: Device, dtype: torch.dtype) -> None:
    stack.transposed = frozen.is_transposed and not frozen.is_turned
    stack.keep_parts_elsewhere(frozen.format, fetch, device.empty((0,), dtype))


def read_in_range(stored: Stored, target: Tensor, expert: int | None = None) -> None:
    stored.read_into(target) if expert is None else stored.read_expert(expert, target)
    is_narrowed = target.dtype == torch.float16 != stored.dtype and target.numel() > 0
    if is_narrowed and any(end.isinf() for end in target.aminmax()):
        raise InputError(f"{stored.name} holds numbers beyond fp16's range.", "Add: --set dtype=fp32")

"""From the tensors in a model's files to those of its modules, by transformers' own conversions."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from snugtune.models.weights.checkpoint import Checkpoint, Entry
from snugtune.models.weights.packed import is_scale, weight_name
from snugtune.models.weights.stored import Stored


@dataclass
class Conversion:
    """Tensors of the files that are split, joined, stacked or turned into tensors of the model."""

    model: Any
    converter: Any
    first_name: str
    # Each with the converter's pattern that it matched.
    sources: list[tuple[str, Stored]] = field(default_factory=list)

    def run(self, has_values: bool = True) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, each in self.sources:
            read = (
                each.read if has_values else partial(torch.empty, each.shape, dtype=each.dtype, device="meta")
            )
            converter.add_tensor(self.first_name, each.name, pattern, read)
        made = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def read(self, name: str) -> Tensor:
        return self.run()[name]

    @property
    def only_stacks(self) -> bool:
        """Whether it stacks each expert's matrices, and joins their rows if there are several."""
        steps = [(type(each), getattr(each, "dim", None)) for each in self.converter.operations]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    def stack(self) -> Stored | None:
        """The same as `run` gives, read an expert at a time. None if the experts are not all alike."""
        columns = [
            [each for own, each in self.sources if own == pattern]
            for pattern in self.converter.source_patterns
        ]
        columns = [each for each in columns if each]
        kinds = {(len(column), each.shape[1:]) for column in columns for each in column}
        is_even = all(each.shape == column[0].shape for column in columns for each in column)
        if len(kinds) != 1 or not is_even:
            return None
        first = columns[0][0]
        shape = len(columns[0]), sum(column[0].shape[0] for column in columns), *first.shape[1:]
        by_expert = list(zip(*columns, strict=True)).__getitem__
        return Stored(self.first_name, shape, first.dtype, first.checkpoint, None, by_expert=by_expert)


class NameMap:
    """Worked out from names and shapes alone."""

    def __init__(self, skeleton: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._transforms = get_model_conversion_mapping(skeleton)
        # By the model's names.
        self.renamed: dict[str, Entry] = {}
        self._conversions: dict[str, Conversion] = {}
        # What the skeleton has no place for, such as a vision tower.
        self.unused: list[Entry] = []
        renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
        for key in sorted(checkpoint.entries, key=dot_natural_key):
            if is_scale(checkpoint, key):
                continue
            entry, key = checkpoint.entries[key], weight_name(checkpoint, key)
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = rename_source_key(key, [], [], prefix, state)
            if name not in state:
                self.unused.append(entry)
            elif pattern is None:
                self.renamed.setdefault(name, entry)
            else:
                found = self._conversions.setdefault(name, Conversion(skeleton, by_pattern[pattern], name))
                found.sources.append((pattern, Stored.of(checkpoint, entry)))

    @property
    def used_transforms(self) -> list[Any]:
        return [each for each in self._transforms if each.was_used()]

    @cached_property
    def converted(self) -> dict[str, tuple[Conversion, Tensor]]:
        """Each tensor that a conversion makes, on "meta". One that lacks a source makes none, or a wrong shape."""
        found: dict[str, tuple[Conversion, Tensor]] = {}
        for conversion in self._conversions.values():
            if stack := self._stacks.get(conversion.first_name):
                found[stack.name] = conversion, torch.empty(stack.shape, dtype=stack.dtype, device="meta")
                continue
            try:
                made = conversion.run(has_values=False)
            except (RuntimeError, ValueError, KeyError, IndexError, AttributeError):
                continue
            found |= {name: (conversion, each) for name, each in made.items()}
        return found

    @cached_property
    def _stacks(self) -> dict[str, Stored | None]:
        return {name: each.stack() for name, each in self._conversions.items() if each.only_stacks}

    def find(self, name: str) -> Stored | None:
        if name in self.renamed:
            return Stored.of(self._checkpoint, self.renamed[name])
        if stack := self._stacks.get(name):
            return stack
        if name not in self.converted:
            return None
        conversion, made = self.converted[name]
        return Stored(
            name, tuple(made.shape), made.dtype, self._checkpoint, None, partial(conversion.read, name)
        )

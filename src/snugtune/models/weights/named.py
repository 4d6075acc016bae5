"""A saved model's weights by the names of its modules, wherever and however its files hold them."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.models.hub import DOWNLOAD_AGAIN
from snugtune.models.source import ModelSource
from snugtune.models.targets import head_name
from snugtune.models.weights.checkpoint import Checkpoint
from snugtune.models.weights.conversion import NameMap
from snugtune.models.weights.initializing import rebuilt
from snugtune.models.weights.stored import Stored
from snugtune.ops.formats import Shape
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Quantize


class StoredWeights:
    def __init__(self, source: ModelSource, checkpoint: Checkpoint) -> None:
        self._source, self.checkpoint = source, checkpoint
        # Its own, since conversions read the shapes of weights that a network no longer holds as parameters.
        self.skeleton = source.skeleton()
        self.map = NameMap(self.skeleton, checkpoint)
        self._state = self.skeleton.state_dict(keep_vars=True)
        self.names = self._state.keys()

    def get(self, names: Sequence[str], shape: Shape | None) -> Stored:
        """`names` are those of one tensor, of which the files may keep any."""
        found = self._find(names) or self._rebuilt(names[0])
        if found is None or shape not in (None, found.shape):
            problem = "is missing" if found is None else f"has the shape {found.shape}, not {shape}"
            raise InputError(
                f"The weights of {self._source.name} do not match its config.json: {names[0]} {problem}.",
                DOWNLOAD_AGAIN,
            )
        return found

    def head(self, model: Any) -> Stored:
        weight = model.get_output_embeddings().weight
        tied = [name for name, each in model.named_parameters(remove_duplicate=False) if each is weight]
        return self.get(tied, tuple(weight.shape))

    def settle_ties(self, model: Any) -> None:
        """As in `from_pretrained`, weights that a config ties stay apart if the files hold them with other values."""
        for name, first in self._apart:
            (owner, attribute), (first_owner, _) = _place(model, name), _place(model, first)
            if owner is not first_owner:
                setattr(owner, attribute, nn.Parameter(torch.empty_like(getattr(owner, attribute))))
        head = f"{head_name(model)}.weight"
        is_optional = self._source.has_separate_head and head in self._ties and not self._source.untied
        if is_optional and self.map.find(head) is None:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight

    @cached_property
    def _ties(self) -> dict[str, list[str]]:
        """For each name that the config ties, all of the names, with the one that the others copy first."""
        groups: dict[str, list[str]] = {}
        for target, source in self.skeleton.all_tied_weights_keys.items():
            if target in self._state and source in self._state:
                group = groups.setdefault(source, [source])
                group += [name for name in groups.get(target, [target]) if name not in group]
                groups |= dict.fromkeys(group, group)
        return groups

    @cached_property
    def _apart(self) -> list[tuple[str, str]]:
        """Each name whose values differ from those of its group, with a name of that group."""
        found = []
        for group in {id(each): each for each in self._ties.values()}.values():
            saved = [(name, each) for name in group if (each := self.map.find(name))]
            for name, each in saved[1:]:
                first, values = saved[0]
                if self._state[name] is self._state[first] and not each.equals(values):
                    found.append((name, first))
        return found

    def _find(self, names: Sequence[str]) -> Stored | None:
        if replaced := next(filter(None, map(self._source.replaced.get, names)), None):
            return Stored.of(self.checkpoint, replaced)
        partners = (
            each for name in names for each in (*self._ties.get(name, ()), *self._twins.get(name, ()))
        )
        return next(filter(None, map(self.map.find, (*names, *partners))), None)

    @cached_property
    def _twins(self) -> dict[str, list[str]]:
        """The names of each tensor, which has several if its module is in several places."""
        return {name: names for names in names_by_tensor(self.skeleton, self._state) for name in names}

    def _rebuilt(self, name: str) -> Stored | None:
        model = self.skeleton
        patterns = (*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ()))
        if name not in self._state or not any(re.search(pattern, name) for pattern in patterns):
            return None
        if (made := rebuilt(model, name)) is None:
            return None
        return Stored(name, tuple(made.shape), made.dtype, self.checkpoint, None, made.clone)


class Weights:
    """For work that needs no network."""

    def __init__(self, source: ModelSource, quantize: Quantize = "none") -> None:
        self.source, self.stored = source, StoredWeights(source, source.checkpoint())
        self.checkpoint, self.skeleton = self.stored.checkpoint, self.stored.skeleton
        self.stored.settle_ties(self.skeleton)
        self.head_name = head_name(self.skeleton)
        self.quantize = quantize


def names_by_tensor(model: Any, state: dict[str, Tensor]) -> list[list[str]]:
    """Each tensor's names, first the one that `save_pretrained` keeps."""
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return [sorted(each, key=lambda name: name in model.all_tied_weights_keys) for each in names.values()]


def _place(model: Any, name: str) -> tuple[nn.Module, str]:
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute

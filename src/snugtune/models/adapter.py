"""A LoRA adapter in PEFT's files: checked against its base model, and put into a network."""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugtune.models.adapter_config import CONFIG_FILE, AdapterConfig, damaged, unsupported
from snugtune.models.experts import STACK_NAMES
from snugtune.models.network import MAGNITUDE_KEY, Network
from snugtune.models.source import ModelSource
from snugtune.models.targets import (
    AdaptedParameter,
    adapted_parameters,
    endings,
    head_name,
    linear_layers,
    matches,
)
from snugtune.models.towers import left_out, present_names
from snugtune.models.weights.checkpoint import Checkpoint, Entry
from snugtune.models.weights.named import Weights
from snugtune.models.weights.stored import pieces
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.errors import InputError
from snugtune.spec.hub import fetch, resolve_commit
from snugtune.spec.job import Job
from snugtune.spec.using import USAGE_FILE

WEIGHTS_FILE, KEY_PREFIX = "adapter_model.safetensors", "base_model.model."


@dataclass(frozen=True)
class SavedAdapter:
    """Layers of unlike rank or scale are brought to one of each: see `pair`."""

    folder: str
    config: AdapterConfig
    checkpoint: Checkpoint
    # Whether a head in the file is the base's own but for a few trained rows.
    has_new_rows: bool
    # The file's tensors by their names in one model: see `on`.
    named: dict[str, Entry] | None = None

    @classmethod
    def open(cls, folder: str, commit: str | None = None) -> "SavedAdapter":
        commit = commit or resolve_commit(folder)
        if (config_path := fetch(folder, CONFIG_FILE, commit)) is None:
            raise damaged(folder, f"it has no {CONFIG_FILE}")
        config = AdapterConfig.read(config_path, folder)
        weights_path = fetch(folder, WEIGHTS_FILE, commit) or fetch(folder, "adapter_model.bin", commit)
        if weights_path is None:
            raise damaged(folder, f"it has no {WEIGHTS_FILE}")
        try:
            checkpoint = Checkpoint(folder, [weights_path])
        except InputError as error:
            raise damaged(folder, error.message) from error
        return cls(folder, config, checkpoint, _has_new_rows(fetch(folder, USAGE_FILE, commit)))

    def on(self, model: Any) -> "SavedAdapter":
        """For a multimodal skeleton. The adapter may be of its text tower alone, or have idle layers in others."""
        if self.named is not None or not left_out(model):
            return self
        named, present = {}, present_names(model)
        for key, entry in self._tensors.items():
            if name := present(key):
                named[name] = entry
            elif not (".lora_A." in key or key.endswith(MAGNITUDE_KEY)) and self.checkpoint.read(entry).any():
                raise unsupported(self.folder, f"trained weights outside the text model ({key})")
        return replace(self, named=named)

    @cached_property
    def _tensors(self) -> dict[str, Entry]:
        if self.named is not None:
            return self.named
        return {key.removeprefix(KEY_PREFIX): entry for key, entry in self.checkpoint.entries.items()}

    @cached_property
    def _keys(self) -> list[str]:
        return [key.removesuffix(".lora_A.weight") for key in self._tensors if key.endswith(".lora_A.weight")]

    @cached_property
    def _parameters(self) -> dict[str, str]:
        """The name of each stack and router's weight that it adapts, by its key."""
        found = {}
        for key in self._keys:
            owner = key.replace(".base_layer", "")
            names = (
                f"{owner}.{each}" for each in (STACK_NAMES if owner.endswith(".experts") else ("weight",))
            )
            targeted = [name for name in names if matches(name, self.config.target_parameters)]
            if targeted:
                # Each later one wraps the module again.
                found[key] = targeted[0 if ".base_layer" in key else -1]
        return found

    @cached_property
    def _adapted(self) -> tuple[str, ...]:
        """The linear layers."""
        return tuple(key for key in self._keys if key not in self._parameters)

    def _is_stack(self, key: str) -> bool:
        return key in self._parameters and not self._parameters[key].endswith(".weight")

    def _ranks(self, of_experts: bool) -> list[int]:
        keys = (key for key in self._keys if self._is_stack(key) == of_experts)
        return [self.config.rank(self._parameters.get(key, key)) for key in keys]

    @cached_property
    def rank(self) -> int:
        return max(self._ranks(of_experts=False), default=self.config.r)

    @cached_property
    def expert_rank(self) -> int | None:
        return max(self._ranks(of_experts=True), default=None)

    @property
    def alpha(self) -> float:
        config = self.config
        return config.lora_alpha * (self.rank / (math.sqrt(config.r) if config.use_rslora else config.r))

    @property
    def targets(self) -> tuple[str, ...]:
        """PEFT lets a target match nothing, and a job does not."""
        named = (
            each
            for each in self.config.plain_targets or ()
            if any(matches(n, (each,)) for n in self._adapted)
        )
        return (tuple(named) or self._adapted) + self._parameter_targets

    @property
    def _parameter_targets(self) -> tuple[str, ...]:
        """As a job names them."""
        names = self._parameters.values()
        given = [
            each for each in self.config.target_parameters if any(matches(name, (each,)) for name in names)
        ]
        bare = tuple(each for each in given if "." not in each)
        return tuple(each for each in given if "." in each) + endings(
            name for name in names if matches(name, bare)
        )

    @property
    def settings(self) -> dict[str, Any]:
        """As the fields of a `Job`."""
        return {
            "method": "lora",
            "rank": self.rank,
            "expert_rank": self.expert_rank,
            "alpha": self.alpha,
            "rslora": False,
            "dora": self.config.use_dora,
            "targets": self.targets,
        }

    def settings_for(self, job: Job) -> dict[str, Any]:
        """The same scale in rsLoRA's terms, where both the adapter and the job use those."""
        if not (job.rslora and self.config.use_rslora):
            return self.settings
        alpha = self.config.lora_alpha * math.sqrt(self.rank / self.config.r)
        return self.settings | {"rslora": True, "alpha": alpha}

    def layers(self, model: Any) -> list[str]:
        """The layers of this skeleton that it adapts. The file must hold their tensors whole, and no others."""
        return self.on(model)._layers(model)

    def parameters(self, model: Any) -> dict[str, AdaptedParameter]:
        """The stacks and routers' weights of this skeleton that it adapts."""
        return adapted_parameters(model, self.on(model)._parameter_targets)

    def _layers(self, model: Any) -> list[str]:
        linears, modules = linear_layers(model), dict(model.named_modules())
        for key in self._tensors:
            layer = key.partition(".lora_")[0]
            if layer in modules and layer not in linears and layer not in self._parameters and layer != key:
                raise unsupported(self.folder, f"{layer} among its target_modules")
            if layer not in modules and re.search(r"\.experts\.\d+\.", layer):
                raise unsupported(self.folder, "a module for each expert, as before transformers 5")
        targets = self.config.plain_targets
        adapted = [
            name
            for name in linears
            if (matches(name, targets) if targets else name in self._adapted and self.config.may_adapt(name))
            and not self._is_saved_whole(name)
        ]
        expected = {name: tuple(each.shape) for name, each in self._whole_tensors(model).items()}
        for name in adapted:
            shape, rank = linears[name].weight.shape, self.config.rank(name)
            outputs, inputs = shape if hasattr(linears[name], "in_features") else shape[::-1]
            expected |= {f"{name}.lora_A.weight": (rank, inputs), f"{name}.lora_B.weight": (outputs, rank)}
            expected |= {f"{name}.{MAGNITUDE_KEY}": (outputs,)} if self.config.use_dora else {}
        for name, (key, experts, (outputs, inputs)) in (parameters := self.parameters(model)).items():
            rank = self.config.rank(name) * (experts or 1)
            expected |= {f"{key}.lora_A.weight": (rank, inputs), f"{key}.lora_B.weight": (outputs, rank)}
        if others := set(self._parameters.values()) - parameters.keys():
            raise unsupported(self.folder, f"{min(others)} among its target_parameters")
        found = {name: entry.shape for name, entry in self._tensors.items()}
        if not found or not (adapted or parameters):
            raise damaged(self.folder, "it adapts no layer of the model" if found else "it holds no tensors")
        for name in expected | found:
            if name not in found or name not in expected:
                raise damaged(self.folder, f"{name} {'is not expected' if name in found else 'is missing'}")
            if found[name] != expected[name]:
                if name in _embedding_names(model) and found[name][1:] == expected[name][1:]:
                    raise unsupported(
                        self.folder, f"a vocabulary that was resized to {found[name][0]:,} tokens"
                    )
                raise damaged(self.folder, f"{name} has the shape {found[name]}, not {expected[name]}")
        return adapted

    def over(self, base: ModelSource) -> ModelSource:
        """The base, checked to suit the adapter, with the modules that the adapter holds whole."""
        model = base.skeleton()
        return self.on(model)._over(base, model)

    def _over(self, base: ModelSource, model: Any) -> ModelSource:
        self._layers(model)
        whole = self._whole_tensors(model)
        if self.has_new_rows and all(name.startswith(f"{head_name(model)}.") for name in whole):
            return base
        every, pair = list(model.named_parameters(remove_duplicate=False)), _embedding_names(model)
        untied: tuple[str, ...] = ()
        for name, parameter in whole.items():
            tied = {other for other, each in every if each is parameter}
            if len(tied) == 1:
                continue
            # An encoder and its decoder keep one embedding here, where PEFT would give each its own.
            if name != pair[0] and tied != set(pair):
                raise unsupported(self.folder, f"modules_to_save with {name}, a tied weight")
            untied = pair
            is_one = not self._is_saved_whole(name) or self.config.ensure_weight_tying
            if is_one and not tied <= whole.keys():
                raise unsupported(self.folder, f"ensure_weight_tying, with {name} saved alone")
        return replace(base, replaced={name: self._tensors[name] for name in whole}, untied=untied)

    def _whole_tensors(self, model: Any) -> dict[str, Tensor]:
        """Those of `modules_to_save`, and embeddings that PEFT saved beside them."""
        prefixes = tuple(name.removesuffix("weight") for name in _embedding_names(model))
        return {
            name: each
            for name, each in model.named_parameters(remove_duplicate=False)
            if self._is_saved_whole(name) or (name in self._tensors and name.startswith(prefixes))
        }

    def _is_saved_whole(self, name: str) -> bool:
        # PEFT takes any module whose name ends so, with or without a dot before it.
        return any(f"{module}." in f"{name}." for module in self.config.modules_to_save)

    def pair(self, layer: str) -> tuple[Tensor, Tensor]:
        """LoRA's A and B at the common rank and scale. Zeros fill both up, so training leaves those at zero."""
        down_RI, up_OR = (
            self._finite(self.checkpoint.read(self.entry(f"{layer}.lora_{side}.weight"))).float()
            for side in "AB"
        )
        name = self._parameters.get(layer, layer)
        rank, ratio = self.config.rank(name), self.config.scale(name) / (self.alpha / self.rank)
        spare = ((self._is_stack(layer) and self.expert_rank) or self.rank) - rank
        down_ERI, up_ORE = down_RI.unflatten(0, (-1, rank)), up_OR.unflatten(1, (rank, -1)) * ratio
        return functional.pad(down_ERI, (0, 0, 0, spare)).flatten(0, 1), functional.pad(
            up_ORE, (0, 0, 0, spare)
        ).flatten(1)

    def magnitude(self, layer: str) -> Tensor:
        """DoRA's, for each output."""
        return self._finite(self.checkpoint.read(self.entry(f"{layer}.{MAGNITUDE_KEY}"))).float()

    def entry(self, name: str) -> Any:
        return self._tensors.get(name)

    def new_rows(self, base: Weights) -> dict[int, Tensor]:
        """Each trained row of the head, over the base's own. The file has the whole head, as the run stored it."""
        entry, rows = self.on(base.skeleton).entry(f"{base.head_name}.weight"), dict[int, Tensor]()
        if entry is None or base.source.replaced:
            return rows
        both = zip(pieces(self.checkpoint, entry), base.stored.head(base.skeleton).pieces(), strict=True)
        for (span, ours), (_, theirs) in both:
            is_same = [(ours == theirs.to(dtype)).all(1) for dtype in TORCH_DTYPES.values()]
            for index in (~torch.stack(is_same).any(0)).nonzero().flatten().tolist():
                rows[span.start + index] = torch.stack(
                    [self._finite(ours[index]).float(), theirs[index].float()]
                )
        return rows

    @torch.no_grad()
    def load_into(self, network: Network, new_rows: dict[int, Tensor]) -> None:
        """The network was assembled with this adapter's settings, and with at least these new tokens."""
        adapter = self.on(network.model)
        for name, tensors in network.adapters().items():
            for target, saved in zip(tensors, adapter.pair(name), strict=True):
                target.copy_(saved)
            if self.config.use_dora:
                layer = network.model.get_submodule(name)
                layer.adapter.magnitude_O.copy_(adapter.magnitude(name))
                layer.adapter.factor_O.copy_(layer.dora_factor())
        if (trained := network.new_rows) is not None:
            storage = TORCH_DTYPES[network.runtime.setup.storage]
            for change_D, token in zip(trained.change_ND, trained.ids_N.tolist(), strict=True):
                if token in new_rows:
                    tuned_D, base_D = new_rows[token]
                    change_D.copy_((tuned_D - base_D.to(storage)) / trained.gain)

    def _finite(self, tensor: Tensor) -> Tensor:
        if not tensor.isfinite().all():
            raise damaged(self.folder, "it holds values that are not finite")
        return tensor


def starting_source(job: Job) -> ModelSource:
    """The model that a job's training starts from."""
    source = ModelSource.open(job)
    return SavedAdapter.open(job.adapter).over(source) if job.adapter else source


def _embedding_names(model: Any) -> tuple[str, str]:
    """Of the head's weight and the input embedding's."""
    embedding = next(name for name, each in model.named_modules() if each is model.get_input_embeddings())
    return f"{head_name(model)}.weight", f"{embedding}.weight"


def _has_new_rows(usage: Path | None) -> bool:
    try:
        return usage is not None and not json.loads(usage.read_bytes()).get("replaces_weights")
    except (OSError, ValueError, AttributeError, RecursionError):
        return False

"""A LoRA adapter in PEFT's files: checked against its base model, and put into a network."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugtune.models.checkpoint import Checkpoint
from snugtune.models.hub import fetch
from snugtune.models.network import Network
from snugtune.models.targets import head_name, linear_layers, matches
from snugtune.models.weights import Weights, pieces
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.errors import InputError

CONFIG_FILE, WEIGHTS_FILE, KEY_PREFIX = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "base_model.model.",
)
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "alora_invocation_tokens")


@dataclass(frozen=True)
class SavedAdapter:
    folder: str
    base: str
    rank: int
    alpha: float
    targets: tuple[str, ...]
    checkpoint: Checkpoint

    @classmethod
    def open(cls, folder: str) -> "SavedAdapter":
        config_path, weights_path = fetch(folder, CONFIG_FILE), fetch(folder, WEIGHTS_FILE)
        if config_path is None or weights_path is None:
            raise _damaged(folder, f"it has no {WEIGHTS_FILE if config_path else CONFIG_FILE}")
        try:
            config = json.loads(config_path.read_text(encoding="utf-8-sig"))
            base, rank, alpha = config["base_model_name_or_path"], config["r"], float(config["lora_alpha"])
            if not (isinstance(base, str) and base and isinstance(rank, int) and rank > 0 and alpha > 0):
                raise ValueError("a setting is out of range")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise _damaged(folder, f"{CONFIG_FILE} does not describe a LoRA adapter ({error!r})") from error
        if used := [key for key in _UNSUPPORTED if config.get(key)]:
            raise InputError(
                f"The adapter in {folder} uses {used[0]}, which snugtune lacks.", "Merge it with PEFT."
            )
        try:
            checkpoint = Checkpoint(folder, [weights_path])
        except InputError as error:
            raise _damaged(folder, error.message) from error
        targets = config.get("target_modules")
        if not (isinstance(targets, list) and all(isinstance(each, str) for each in targets)):
            # A pattern, which is never run. The file tells what it matched.
            keys = (key.removeprefix(KEY_PREFIX) for key in checkpoint.entries)
            targets = [key.removesuffix(".lora_A.weight") for key in keys if key.endswith(".lora_A.weight")]
        alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
        return cls(folder, base, rank, alpha, tuple(targets), checkpoint)

    @property
    def settings(self) -> dict[str, Any]:
        """As the fields of a `Job`."""
        return {"method": "lora", "rank": self.rank, "alpha": self.alpha, "targets": self.targets}

    def layers(self, model: Any) -> list[str]:
        """The layers of this skeleton that it adapts. The file must hold their tensors whole, and no others."""
        adapted = {name: each for name, each in linear_layers(model).items() if matches(name, self.targets)}
        expected: dict[str, tuple[int, ...]] = {}
        for name, module in adapted.items():
            outputs, inputs = (
                module.weight.shape if hasattr(module, "in_features") else module.weight.shape[::-1]
            )
            expected |= {
                f"{name}.lora_A.weight": (self.rank, inputs),
                f"{name}.lora_B.weight": (outputs, self.rank),
            }
        found = {key.removeprefix(KEY_PREFIX): entry.shape for key, entry in self.checkpoint.entries.items()}
        head = model.get_output_embeddings().named_parameters(head_name(model))
        expected |= {name: tuple(each.shape) for name, each in head if name in found}
        if not found or not adapted:
            raise _damaged(self.folder, "it adapts no layer of the model" if found else "it holds no tensors")
        for name in expected | found:
            if name not in found or name not in expected:
                raise _damaged(self.folder, f"{name} {'is not expected' if name in found else 'is missing'}")
            if found[name] != expected[name]:
                raise _damaged(self.folder, f"{name} has the shape {found[name]}, not {expected[name]}")
        return list(adapted)

    def pair(self, layer: str) -> tuple[Tensor, Tensor]:
        """LoRA's A and B."""
        down, up = (
            self._finite(self.checkpoint.read(self.entry(f"{layer}.lora_{side}.weight"))) for side in "AB"
        )
        return down.float(), up.float()

    def entry(self, name: str) -> Any:
        entries = self.checkpoint.entries
        return entries.get(KEY_PREFIX + name) or entries.get(name)

    def new_rows(self, base: Weights) -> dict[int, Tensor]:
        """Each trained row of the head, over the base's own. The file has the whole head, as the run stored it."""
        entry, rows = self.entry(f"{base.head_name}.weight"), dict[int, Tensor]()
        if entry is None:
            return rows
        both = zip(
            pieces(self.checkpoint, entry),
            pieces(base.checkpoint, base.loader.head_entry(base.skeleton)),
            strict=True,
        )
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
        for name, tensors in network.adapters().items():
            for target, saved in zip(tensors, self.pair(name), strict=True):
                target.copy_(saved)
        if (trained := network.kit.new_rows) is not None:
            storage = TORCH_DTYPES[network.kit.setup.storage]
            for change_D, token in zip(trained.change_ND, trained.ids_N.tolist(), strict=True):
                if token in new_rows:
                    tuned_D, base_D = new_rows[token]
                    change_D.copy_((tuned_D - base_D.to(storage)) / trained.gain)

    def _finite(self, tensor: Tensor) -> Tensor:
        if not tensor.isfinite().all():
            raise _damaged(self.folder, "it holds values that are not finite")
        return tensor


def _damaged(folder: str | Path, problem: str) -> InputError:
    return InputError(
        f"The adapter in {folder} is damaged: {problem.rstrip('.')}.",
        "Copy it again from where it was made, or train again.",
    )

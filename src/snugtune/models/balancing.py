"""The loss that keeps a router that is trained from sending every token to the same few experts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.data.packing import Batch
from snugtune.models.experts import active_experts
from snugtune.models.targets import trains_routers
from snugtune.ops.device import Device
from snugtune.spec.job import Job


def balancing_weight(skeleton: Any, job: Job) -> float:
    """0 where the routers are frozen, the model was not trained with such a loss, or ours is not one per token."""
    if skeleton.config.is_encoder_decoder or not job.is_supervised or not trains_routers(skeleton, job):
        return 0.0
    config = skeleton.config.get_text_config()
    # A config keeps any key of its file, also one that its model never reads.
    return float(config.router_aux_loss_coef or 0) if hasattr(type(config), "router_aux_loss_coef") else 0.0


class Balancing:
    """transformers' loss, but of each example by itself, so that it does not depend on what is packed together."""

    def __init__(self, model: Any, weight: float) -> None:
        self._weight, self._active = weight, active_experts(model)
        # For each call of the model, every layer's scores.
        self._calls: list[tuple[Tensor, ...]] | None = None
        model.register_forward_pre_hook(self._ask, with_kwargs=True)
        model.register_forward_hook(self._keep)

    def begin(self) -> None:
        self._calls = []

    def loss(self, batch: Batch, device: Device) -> Tensor:
        """Each example counts once for each of its trained tokens. Its last token, which predicts none, is left out."""
        calls, self._calls = self._calls or [], None
        layers = [torch.cat([each.flatten(0, -2) for each in layer]) for layer in zip(*calls, strict=True)]
        if not layers:
            return device.empty((), torch.float32).zero_()
        lengths, rows = batch.lengths - 1, len(layers[0])
        # The examples lie end to end, or else in padded rows.
        widths = lengths if rows == lengths.sum() else np.full_like(lengths, rows // len(lengths))
        starts_B1, places_T = (np.cumsum(widths) - widths)[:, None], np.arange(rows)
        is_its_BT = (places_T >= starts_B1) & (places_T < starts_B1 + lengths[:, None])
        mean_BT = device.put((is_its_BT / np.maximum(1, lengths[:, None]) / len(layers)).astype(np.float32))
        shares_TE, chosen_TE = torch.zeros((2, *layers[0].shape), device=mean_BT.device)
        for scores_TE in layers:
            own_TE = scores_TE.float().softmax(-1)
            shares_TE = shares_TE + own_TE
            chosen_TE = chosen_TE + torch.zeros_like(own_TE).scatter_(
                1, own_TE.topk(self._active).indices, 1.0
            )
        losses_B = ((mean_BT @ shares_TE) * (mean_BT @ chosen_TE)).sum(1) * shares_TE.shape[1]
        return (losses_B * device.put(batch.trained_counts.astype(np.float32))).sum() * self._weight

    def _ask(self, _model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._calls is None:
            return args, kwargs
        # With labels, the model would add its own.
        return args, {name: value for name, value in kwargs.items() if name != "labels"} | {
            "output_router_logits": True
        }

    def _keep(self, _model: Any, _args: Any, output: Any) -> None:
        if self._calls is not None:
            self._calls.append(tuple(getattr(output, "router_logits", None) or ()))

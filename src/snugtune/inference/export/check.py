"""Measuring how far an export is from the run that it was made of."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugtune.data.packing import Batch
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, free_memory
from snugtune.inference.serving.planning import Deployment
from snugtune.models.probe.probing import traits_at
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Dtype

_PROBE = "The committee met on 12 May, and agreed that x < 5 in all but three of the cases that it had seen."
_PROBE_TOKENS = 32
# As shares of the largest logit. Rounding stays far below them, and a wrong merge does not.
_TOLERANCES: dict[Dtype, float] = {"fp32": 2e-3, "fp16": 0.1, "bf16": 0.25}


def check_export(saved: Saved, folder: Path, dtype: Dtype, deployment: Deployment) -> dict[str, Any]:
    """Both models in turn, in fp32, and a layer at a time where they can be. Gives fields of `Export`."""
    ids = np.array(saved.prompter.opening_ids(_PROBE)[:_PROBE_TOKENS] + list(saved.stop_ids[:1]), np.int64)
    source, lengths = ids[: len(ids) * saved.source.is_seq2seq], np.array([len(ids)])
    batch = Batch(ids, lengths, np.arange(0 if len(source) else 1, len(ids)), source, lengths[: len(source)])
    demand = Demand(np.array([[batch.token_count, len(source), batch.trained_count]]), np.zeros(0, np.int64))
    pins: dict[str, Any] = {"dtype": "fp32", "path": "stock"}
    if deployment.pins.get("path") != "stock" and traits_at(saved.source, len(ids)).path != "stock":
        pins = {"dtype": "fp32", "streamed_layers": saved.source.layer_count, "stream_from": "disk"}
    logits: list[torch.Tensor] = []
    for model in (saved, Saved.open(str(folder))):
        planned = PlannedModel.plan(model, demand, replace(deployment, pins=pins, is_warm=bool(logits)))
        if not planned.serving.fits:
            message = "The export could not be compared with the run, since the model does not fit in memory."
            finding = Finding(
                code="export-unchecked", severity="warning", message=message, fix="Raise --memory."
            )
            return {"max_logit_difference": None, "same_top_token": None, "findings": (finding,)}
        with planned.loaded() as generator:
            planned.switch_on(generator)
            with torch.no_grad():
                logits.append(generator.network.head.logits(generator.network.backbone(batch)).cpu())
            del generator
        free_memory()
    differences_T = (logits[0] - logits[1]).abs().amax(1)
    difference = differences_T.max().item()
    # Rounding can send a token to another expert, and a wrong merge moves every token.
    judged = differences_T.median().item() if saved.source.has_routers else difference
    if not judged <= _TOLERANCES[dtype] * logits[0].abs().max().item():
        raise SnugtuneError(
            f"The export's logits differ from the run's by {difference:.3g}, so it was removed.",
            "Please report the model." if dtype == "fp32" else "Add: --dtype fp32",
        )
    same = (logits[0].argmax(1) == logits[1].argmax(1)).float().mean().item()
    return {"max_logit_difference": difference, "same_top_token": same, "findings": ()}

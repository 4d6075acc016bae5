"""Exporting a run as a model that needs only transformers."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugtune.api.inputs import passing_on
from snugtune.inference.export_check import check_export
from snugtune.inference.loaded import venue_of
from snugtune.models.hub import quiet_libraries
from snugtune.models.merging import merged_tensors
from snugtune.models.weights import Weights
from snugtune.monitor.system import peak_resident_bytes
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import InputError
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options
from snugtune.spec.results import Event
from snugtune.spec.setup import Dtype
from snugtune.spec.using import Export
from snugtune.use.card import model_card
from snugtune.use.exporting import export_dtype, whole_or_absent, write_settings, write_shards
from snugtune.use.saved import Saved


def export(
    run: Name,
    out: Name,
    *,
    dtype: Dtype | None = None,
    on_event: Callable[[Event], None] | None = None,
    **options: Any,
) -> Export:
    """Merge a run into its base model in the new folder `out`, reload that, and measure how far it is from the run."""
    with quiet_libraries():
        machine, folder, emit = (
            Options("export", options, ("memory",)).take(Machine),
            Path(out),
            passing_on(on_event),
        )
        if dtype not in (None, *TORCH_DTYPES):
            raise InputError(f"--dtype is {dtype}.", f"Give one of: {', '.join(TORCH_DTYPES)}.")
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists, and is not an empty folder.", "Give another --out.")
        saved = Saved.open(os.fspath(run), needs_run=True)
        dtype = export_dtype(saved, dtype)
        base = Weights(saved.source, saved.usage.quantize)
        venue = venue_of(saved, machine)
        tensors = merged_tensors(base, saved.adapter, TORCH_DTYPES[dtype], venue.pins.get("path") == "stock")
        size = sum(each.nbytes for each in tensors.values())
        require_disk(folder, size + 2**25, "The export", "Free some space, or give another --out or --dtype.")
        with whole_or_absent(folder) as draft:
            emit("stage", stage="Merging" if saved.adapter else "Copying")
            write_shards(tensors, draft)
            write_settings(saved, dtype, f"{base.head_name}.weight" in tensors, draft)
            emit("stage", stage="Checking what was written")
            measured = check_export(saved, draft, dtype, venue)
            result = Export(
                out=str(folder), dtype=dtype, bytes=size, peak_bytes=peak_resident_bytes(), **measured
            )
            (draft / "README.md").write_text(model_card(saved, result), encoding="utf-8")
        for finding in result.findings:
            emit("finding", finding=finding)
        return result

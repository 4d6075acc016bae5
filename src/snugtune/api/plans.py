"""`plan`, which answers from the cache without importing torch where nothing that it depends on has changed."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from snugtune.api.inputs import rows_as_files
from snugtune.machine.catalogue import catalogue
from snugtune.machine.libraries import FLOORS, why_missing
from snugtune.planner import cache
from snugtune.spec.collector import collector_paused
from snugtune.spec.errors import InputError
from snugtune.spec.options import Name
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request


def plan(
    model: Name, data: Any = None, *, examples: int | None = None, longest: bool = False, **options: Any
) -> Plan:
    """What fits, how fast, and why, from the model's config alone. If nothing fits, `fits` is false.

    With no data, there are `examples` examples, each as long as the length limits.
    """
    with rows_as_files({"data": data, **options}) as (options, _):
        request = Request.of(model, options)
        if request.job.data is not None and examples is not None:
            raise InputError("--examples stands in for data, and data was given.", "Leave one out.")
        key = _key(request, examples, longest)
        with contextlib.suppress(ValidationError):
            if key and (saved := cache.load(key)):
                return Plan.model_validate(saved)
        with collector_paused():
            from snugtune.api.planning import new_plan

        made = new_plan(request, examples, longest)
        if key:
            cache.save(key, made.model_dump(mode="json"))
        return made


def _key(request: Request, examples: int | None, longest: bool) -> Path | None:
    """None for a plan that reads data, an earlier run, the hub or this machine's free memory."""
    job, machine = request.job, request.machine
    if job.data or job.adapter or not machine.gpu or not Path(job.model).is_dir():
        return None
    folder = Path(job.model)
    if (folder / "job.yaml").exists() or (folder / "adapter_config.json").exists():
        return None
    try:
        files = [
            path.read_bytes()
            for name in ("config.json", "generation_config.json")
            if (path := folder / name).exists()
        ]
        # What a quantized model's files hold can change its plan.
        sizes = sorted((path.name, path.stat().st_size) for path in folder.glob("*.safetensors"))
    except OSError:
        return None
    settings = [each and each.model_dump() for each in (job, machine, request.earlier_setup, *catalogue())]
    digests = [hashlib.sha256(each).hexdigest() for each in files]
    return cache.key("plans", settings, digests, sizes, examples, longest, list(map(why_missing, FLOORS)))

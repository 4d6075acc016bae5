"""Making sure that a resumed run is the run that it goes on with."""

import hashlib
from pathlib import Path

from snugtune.data.prepare import Prepared
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.request import Request
from snugtune.trainer.state import DataStamp

# The data's stamp covers what these give, wherever the files now lie.
_READ_BY_CONTENT = {"data", "eval_data", "tokenizer"}
# Left out, these come from the data, and a change in that is the thing to tell.
_FROM_THE_DATA = {"max_length", "max_target_length", "epochs"}
_KEEP_OR_START_ANEW = "Resume with the same {}, or start a new run with another --out."


def stamp_of(data: Prepared) -> DataStamp:
    digest = hashlib.sha256()
    for corpus in filter(None, (data.train, data.held_out)):
        for array in (corpus.tokens, corpus.trained, corpus.offsets, corpus.source_lengths, corpus.rows):
            # In pieces, since a mapped array may not be contiguous.
            for start in range(0, len(array), 2**20):
                digest.update(array[start : start + 2**20].tobytes())
    return DataStamp(
        examples=len(data.train),
        held_out=len(data.held_out or ()),
        tokens=int(data.train.sizes[:, 0].sum()),
        digest=digest.hexdigest(),
    )


def require_same_run(earlier: Request, then: DataStamp | None, job: Job, now: DataStamp) -> None:
    """`then` is unknown for a run that wrote no checkpoint, and has nothing to lose."""
    changes = {
        name: f"--{name.replace('_', '-')} was {_shown(getattr(earlier.job, name))} and is now {_shown(value)}"
        for name, value in job
        if name not in _READ_BY_CONTENT
        and _meaning(name, value) != _meaning(name, getattr(earlier.job, name))
    }
    has_data_changed = then is not None and then != now
    if changes.keys() - (_FROM_THE_DATA if has_data_changed else set()):
        message = f"The job has changed since this run began: {'; '.join(changes.values())}."
        raise InputError(message, _KEEP_OR_START_ANEW.format("settings"))
    if then is not None and has_data_changed:
        counts = [
            f"{name.replace('_', '-')} {getattr(then, name):,} then and {getattr(now, name):,} now"
            for name in ("examples", "held_out", "tokens")
            if getattr(then, name) != getattr(now, name)
        ]
        difference = (
            "; ".join([*counts, *changes.values()])
            or "the counts are the same, but the text or its order is not"
        )
        message = f"The data in {job.data} has changed since this run began: {difference}."
        raise InputError(message, _KEEP_OR_START_ANEW.format("data"))


def _meaning(name: str, value: object) -> object:
    return Path(str(value)).resolve() if name in ("model", "adapter") else value


def _shown(value: object) -> str:
    return "not given" if value is None else ",".join(value) if isinstance(value, tuple) else str(value)

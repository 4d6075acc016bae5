"""A run's model folder before it has its name. All but the weights is written, and their room taken, before
the first step, so that a lack of room costs no training."""

import contextlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugtune.data.prepare import Prepared
from snugtune.data.trained_rows import TrainedRows
from snugtune.models.source import ModelSource
from snugtune.models.weights.saving import save_usage, weights_file_bytes
from snugtune.spec.disk import flush_to_disk, reserve
from snugtune.spec.errors import InputError
from snugtune.spec.units import format_size
from snugtune.trainer.lineage import earlier_answer_limit, labels_learned
from snugtune.trainer.state import Order

_DRAFT, _WEIGHTS_ROOM, _OTHER_ROOM = ".snugtune.model", "room-for-weights", "room-for-the-rest"
# For the configs and the run's last state, which has a loss for each step.
_OTHER_BYTES, _BYTES_PER_STEP = 2**16, 24


@contextmanager
def drafted(order: Order, source: ModelSource, data: Prepared, trained: TrainedRows) -> Iterator[None]:
    draft, setup = Path(order.out, _DRAFT), order.plan.setup
    size = weights_file_bytes(source, order.job, setup, bool(data.new_token_ids or order.job.adapter))
    labels, least_limit = labels_learned(order.job, data, source.is_seq2seq), earlier_answer_limit(order.job)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        try:
            draft.mkdir()
            save_usage(source, order.base, data, setup, draft, labels, least_limit)
            trained.save(draft)
            reserve(draft / _WEIGHTS_ROOM, size)
            reserve(draft / _OTHER_ROOM, _OTHER_BYTES + _BYTES_PER_STEP * order.plan.steps)
        except OSError as error:
            raise InputError(
                f"The result, {format_size(size)} of weights and a tokenizer, cannot be written in {order.out}: "
                f"{error.strerror}.",
                "Free some space, raise your quota or `ulimit -f`, or give another --out.",
            ) from error
        yield
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def finishing(run_folder: Path) -> Iterator[Path]:
    """Gives the draft for the weights to be written in, and then names it `model`."""
    draft = run_folder / _DRAFT
    for name in (_WEIGHTS_ROOM, _OTHER_ROOM):
        (draft / name).unlink(missing_ok=True)
    before = set(draft.iterdir())
    try:
        yield draft
        for path in draft.iterdir():
            flush_to_disk(path)
        draft.rename(run_folder / "model")
    except BaseException:
        # A checkpoint needs their room.
        with contextlib.suppress(OSError):
            for path in set(draft.iterdir()) - before:
                path.unlink()
        raise

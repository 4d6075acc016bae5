"""What a saved model, and the runs before it, were trained on: rows, labels and lengths of answers."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snugtune.data.labels import labels_among, trained_answers
from snugtune.data.prepare import Prepared, prepare
from snugtune.data.prompting import Prompter
from snugtune.data.trained_rows import TRAINED_ROWS_FILE, TrainedRows
from snugtune.inference.saved import Saved
from snugtune.planner.workload import Workload
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.resuming import stamp_of

# The rows, and what is not known of them.
Lineage = tuple[TrainedRows, list[Finding]]


def rows_before(job: Job, later: tuple[Path, ...] = ()) -> Lineage:
    """Those of the run that a job starts from, if it does."""
    folder = _earlier_run(job)
    if folder is None or folder.resolve() in later:
        return TrainedRows(), []
    return rows_of(Saved.open(str(folder)), (*later, folder.resolve()))


def labels_learned(job: Job, data: Prepared, is_seq2seq: bool) -> tuple[str, ...]:
    """The labels that the job's model will know. One that has also learned free text is held to none."""
    saved = _earlier_model(job)
    known = saved.usage.labels if saved else ()
    if not job.is_supervised:
        return known
    if not data.is_chat or (saved and not known):
        return ()
    return labels_among(trained_answers(data.train, Prompter(data.tokenizer, is_seq2seq=is_seq2seq)), known)


def earlier_answer_limit(job: Job) -> int:
    """A model still writes the answers that an earlier run taught it, however short the new ones are."""
    saved = _earlier_model(job)
    return saved.answer_limit if saved and saved.request and saved.usage.is_chat else 0


def _earlier_model(job: Job) -> Saved | None:
    if (folder := _earlier_run(job)) is None:
        return None
    # An adapter's base may have moved, and is then where the job says.
    return replace(Saved.open(str(folder)), given_base=job.model if job.adapter else None)


def _earlier_run(job: Job) -> Path | None:
    folder = Path(job.adapter or job.model)
    is_tuned = job.adapter or (folder / TRAINED_ROWS_FILE).is_file() or (folder.parent / "job.yaml").is_file()
    return folder if is_tuned and folder.is_dir() else None


def rows_of(saved: Saved, later: tuple[Path, ...] = ()) -> Lineage:
    if path := saved.file(TRAINED_ROWS_FILE):
        return TrainedRows.read(path), []
    if saved.request is None:
        return TrainedRows(), [_unknown(f"{saved.name} does not say which rows it was trained on")] * bool(
            saved.adapter
        )
    # A run of format 1 has no hashes, so its data is read again.
    earlier, findings = rows_before(saved.request.job, later)
    job = saved.request.job.model_copy(update={"tokenizer": saved.name, "repair_tokenizer": False})
    with suppress(InputError):
        data = prepare(job, saved.source.facts)
        if _is_what_it_read(saved, job, data):
            return data.added_to(earlier, job), findings
        # Which of these rows it held out can no longer be told.
        every = prepare(job.model_copy(update={"eval": False}), saved.source.facts)
        problem = f"{job.data} has changed since {saved.run} read it, so all its rows count as trained on"
        return every.added_to(earlier, job), [*findings, _unknown(problem)]
    return earlier, [*findings, _unknown(f"{job.data}, which {saved.run} was trained on, cannot be read")]


def _is_what_it_read(saved: Saved, job: Job, data: Prepared) -> bool:
    assert saved.run is not None
    if state := Checkpoints(saved.run).finished():
        return state.data == stamp_of(data)
    # With the checkpoints deleted, the counts are all that is left to compare.
    plan, scores = saved.summary.get("plan") or {}, saved.summary.get("eval") or {}
    counts = plan.get("tokens"), scores.get("examples", len(data.held_out or ()))
    return counts == (Workload.of(job, data).tokens, len(data.held_out or ()))


def _unknown(problem: str) -> Finding:
    return Finding(
        code="trained-rows-unknown",
        severity="warning",
        message=f"{problem}. Rows that it has seen may not be recognized.",
        fix="Evaluate on rows that you know to be new.",
    )

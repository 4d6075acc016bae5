"""Which objective a job's data calls for, and whether the job's settings and data suit it."""

from typing import Any

from snugtune.data.corpus import Corpus
from snugtune.data.prompting import answer_limit
from snugtune.data.sources import Part, open_held_out, open_parts
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job, Objective
from snugtune.spec.model_facts import ModelFacts

_APPLY_TO: dict[str, tuple[Objective, ...]] = {
    "beta": ("dpo", "kto", "grpo"),
    "preference_loss": ("dpo",),
    "sft_weight": ("dpo",),
    "undesirable_weight": ("kto",),
    "reward": ("grpo",),
    "generations": ("grpo",),
    "label_smoothing": ("sft",),
    "eval_every": ("sft", "dpo", "kto"),
    "patience": ("sft", "dpo", "kto"),
}
# Dropout would make the model differ from its own reference, and from the one that sampled an answer.
_DEFAULTS: dict[Objective, dict[str, Any]] = {
    "sft": {},
    "dpo": {"dropout": 0.0, "beta": 0.1, "preference_loss": "sigmoid", "sft_weight": 0.0},
    "kto": {"dropout": 0.0, "beta": 0.1, "undesirable_weight": 1.0},
    "grpo": {"dropout": 0.0, "beta": 0.0, "generations": 8},
}
_MOST_IMBALANCE, _ROOM_TO_REASON = 2, 128
_HOLDS = {"sft": "answers to imitate", "dpo": "preference pairs", "kto": "rows labelled true or false"}
_NEEDS = {
    "dpo": "DPO needs a `chosen` and a `rejected` answer in every row, and no --response.",
    "kto": "KTO needs a `label` of true or false in every row, or a `chosen` and a `rejected` answer.",
}


def with_objective(job: Job) -> Job:
    """With `auto` replaced by what the data's shape calls for, and with that objective's defaults."""
    objective = job.objective
    if objective == "auto":
        objective = _called_for(open_parts(job)) if job.data else "sft"
    for name, objectives in _APPLY_TO.items():
        if getattr(job, name) not in (None, Job.model_fields[name].default) and objective not in objectives:
            why = (
                f", which the data's {_HOLDS[objective]} call for"
                if job.objective == "auto" and job.data
                else ""
            )
            raise InputError(
                f"--{name.replace('_', '-')} has no meaning with --objective {objective}{why}.",
                f"Leave it out, or use --objective {objectives[0]}.",
            )
    if job.beta == 0 and objective != "grpo":
        raise InputError(f"With --beta 0, {objective.upper()} would learn nothing.", "Try the default, 0.1.")
    if job.beta and objective == "grpo" and job.method != "lora":
        raise InputError(
            f"With --method {job.method}, GRPO's --beta would need a second copy of the model.",
            "Leave --beta out, or use --method lora.",
        )
    defaults = {name: value for name, value in _DEFAULTS[objective].items() if getattr(job, name) is None}
    return job.model_copy(update={"objective": objective, **defaults})


def for_scoring(job: Job, reward: str | None) -> Job:
    """A run's job as an evaluation reads rows with it: for a reward if there is one, and else as their shape says."""
    if reward or job.objective == "grpo":
        unset = {name: Job.model_fields[name].default for name in _APPLY_TO}
        return job.model_copy(update={**unset, "objective": "grpo", "reward": reward or job.reward})
    if job.objective == "sft" or job.eval_data is None:
        return job
    found = objective_of(open_held_out(job.model_copy(update={"objective": "auto"})))
    return job.model_copy(update={"objective": found})


def objective_of(part: Part) -> Objective:
    source = part.source
    if source.has_pairs:
        return "dpo"
    # Where every label is true, the rows are simply good answers.
    return "kto" if source.has_labels and any(each.is_rejected for each in source.records()) else "sft"


def _called_for(parts: list[Part]) -> Objective:
    (objective, name), *others = {
        objective_of(each): each.name for each in parts if each.role != "held_out"
    }.items()
    for other, other_name in others:
        raise InputError(
            f"{name} holds {_HOLDS[objective]}, and {other_name} holds {_HOLDS[other]}.",
            "Train on one after the other, or add --objective sft to learn from the good answers of both.",
        )
    return objective


def require_feedback(parts: list[Part], job: Job) -> None:
    for part in parts if job.objective in _NEEDS else ():
        if not (part.source.has_pairs or (job.objective == "kto" and part.source.has_labels)):
            raise InputError(f"{part.name} is read as {part.source.shape}.", _NEEDS[job.objective])


def balance_findings(train: Corpus, job: Job) -> list[Finding]:
    if job.objective != "kto":
        return []
    bad, good = int(train.bad.sum()), int((~train.bad).sum())
    if not (bad and good):
        message = f"All {len(train):,} rows to train on are labelled {'false' if bad else 'true'}."
        fix = "KTO learns best from both kinds."
    elif not 1 / _MOST_IMBALANCE <= bad * (job.undesirable_weight or 1) / good <= _MOST_IMBALANCE:
        message = f"{good:,} rows are labelled true and {bad:,} false, so one kind outweighs the other."
        fix = f"To balance them, add: --undesirable-weight {good / bad:.2g}"
    else:
        return []
    return [Finding(code="unbalanced-labels", severity="warning", message=message, fix=fix)]


def sampling_limit(train: Corpus, job: Job, model: ModelFacts) -> int:
    """The most tokens in a sampled answer."""
    # The other rewards look at a result, which the model may have to work its way to.
    least = 0 if job.reward in ("exact", "sql") else _ROOM_TO_REASON
    return job.max_target_length or min(max(answer_limit(train), least), model.max_positions or 2**24)

"""The recipe that a job gets where it names none."""

from typing import Any

from snugtune.models.source import ModelSource
from snugtune.models.targets import adapted_parameters, resolve_targets
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

# By method, for an encoder-decoder and for a causal model. T5's weights are far larger numbers.
_LEARNING_RATES = {"lora": (2e-3, 2e-4), "full": (3e-4, 2e-5), "galore": (2e-3, 1e-4)}
# Of those, for an objective that only nudges a model which can already answer.
_FEEDBACK_SHARES = {"lora": 0.25, "full": 0.05, "galore": 0.05}
_RANKS = {"lora": 16, "galore": 128}
_FEW_EXAMPLES = 1000
# It gives the default rank the scale that it has without rsLoRA.
_RSLORA_ALPHA = 8.0
# What `--lr auto` tries, as multiples of the default.
_RATE_MULTIPLES = (0.4, 1, 2.5, 6.25)
_APPLY_TO = {
    "rank": ("lora", "galore"),
    "targets": ("lora", "galore"),
    "alpha": ("lora",),
    "rslora": ("lora",),
    "dora": ("lora",),
    "lora_plus": ("lora",),
    "expert_rank": ("lora",),
    "adapter": ("lora",),
    "lora_dropout": ("lora",),
    "freeze_embeddings": ("full", "galore"),
}


def with_time_defaults(job: Job) -> Job:
    """A run that is short of time learns more from each step without dropout, and its steps are quicker."""
    return job.model_copy(update={"dropout": 0.0}) if job.time and job.dropout is None else job


def with_model_defaults(job: Job, source: ModelSource) -> Job:
    """Also refuses what does not suit the model or the method, before any data is read."""
    for name, methods in _APPLY_TO.items():
        if getattr(job, name) and job.method not in methods:
            raise InputError(
                f"--{name.replace('_', '-')} has no meaning with --method {job.method}.",
                f"Leave it out, or use --method {methods[0]}.",
            )
    if job.eval_data and not job.eval:
        raise InputError("--eval-data and --no-eval contradict each other.", "Leave one out.")
    if job.dora and job.lora_dropout:
        raise InputError("--dora cannot be combined with --lora-dropout.", "Leave one out.")
    alpha = _RSLORA_ALPHA if job.rslora else 2.0 * (job.rank or _RANKS["lora"])
    lr = _LEARNING_RATES[job.method][0 if source.is_seq2seq else 1]
    defaults: dict[str, Any] = {
        "lr": lr if job.is_supervised else round(lr * _FEEDBACK_SHARES[job.method], 12),
        "batch_size": 16 if source.is_seq2seq else 8,
        "rank": _RANKS.get(job.method),
        "alpha": alpha if job.method == "lora" else None,
    }
    changes = {name: value for name, value in defaults.items() if getattr(job, name) is None}
    if job.method != "full":
        skeleton = source.outline
        targets = changes["targets"] = resolve_targets(skeleton, job.targets, job.method == "lora")
        if job.dora and adapted_parameters(skeleton, targets):
            raise InputError(
                "--dora is for linear layers, and PEFT could not load it on experts or a router.",
                "Leave it out, or name only linear layers, such as: --targets q_proj,k_proj,v_proj,o_proj",
            )
        if source.experts and any(each.experts for each in adapted_parameters(skeleton, targets).values()):
            # A token passes through so many adapters, which together have the rank of one.
            changes["expert_rank"] = job.expert_rank or max(
                1, (job.rank or _RANKS["lora"]) // source.experts.active
            )
        elif job.expert_rank:
            raise InputError("--expert-rank has no meaning, since no experts are adapted.", "Leave it out.")
    return job.model_copy(update=changes)


def rates_to_try(job: Job) -> list[float]:
    """`job` has its default rate. Under LoRA+, the two matrices' rates lie on either side of it."""
    assert job.lr is not None
    return [float(f"{job.lr * each / (job.lora_plus or 1) ** 0.5:.3g}") for each in _RATE_MULTIPLES]


def with_data_defaults(job: Job, examples: int, max_length: int, max_target_length: int | None) -> Job:
    repeats = examples < _FEW_EXAMPLES and job.objective != "grpo"
    epochs = job.epochs or (None if job.max_steps or job.time else 3.0 if repeats else 1.0)
    return job.model_copy(
        update={"epochs": epochs, "max_length": max_length, "max_target_length": max_target_length}
    )

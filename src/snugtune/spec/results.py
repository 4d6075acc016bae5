"""What a run reports, while it goes and at its end."""

from collections.abc import Callable
from typing import Any, Literal

from snugtune.spec.base import Shown, Sparse, Spec
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.readings import Reading

Measure = Literal["loss", "chrf", "accuracy", "field_match", "preference_accuracy", "margin", "reward"]


class Scores(Sparse):
    """Of one model. A score that does not apply is None, and is left out of the JSON."""

    # On the answers to imitate: of pairs the chosen ones, and of labelled rows the true ones.
    loss: float | None = None
    perplexity: float | None = None
    # By the implicit reward, which is the tuned model's log-probability less the base's, times beta.
    preference_accuracy: float | None = None
    margin: float | None = None
    # The share of pairs whose chosen answer has the higher log-probability per token.
    chosen_likelier: float | None = None
    reward: float | None = None
    # Of generated answers against the file's own text. BLEU and chrF go from 0 to 100, the others to 1.
    # The first two are for labels.
    accuracy: float | None = None
    macro_f1: float | None = None
    exact_match: float | None = None
    rouge_l: float | None = None
    bleu: float | None = None
    chrf: float | None = None
    sql_parses: float | None = None
    sql_match: float | None = None
    json_valid: float | None = None
    json_match: float | None = None
    # The share of an expected answer's fields that the answer has right, and that share for each field.
    field_match: float | None = None
    fields: dict[str, float] | None = None
    # The mean of each score that the user's own functions gave.
    metrics: dict[str, float] | None = None
    # Answers that had not stopped at the limit on new tokens.
    hit_limit: int | None = None
    answer_tokens: float | None = None


class Sample(Spec):
    """A held-out prompt, with the answer in the data and the answers of both models."""

    prompt: str
    expected: str
    base: str
    tuned: str


class LabelScores(Spec):
    """Of the tuned model, on one label."""

    label: str
    examples: int
    precision: float
    recall: float
    f1: float


class SourceScores(Spec):
    """On the held-out rows of one of several sources."""

    name: str
    examples: int
    answered: int
    base: Scores
    tuned: Scores


class Evaluation(Shown):
    """A tuned model against its base. Most fields have defaults, since an older run's summary has only the losses."""

    examples: int
    # Examples that the model had been trained on. They are left out of `examples`, unless there are no others.
    trained_examples: int = 0
    scored_on: Literal["held-out", "trained"] = "held-out"
    # Rows that the scores of generated answers cover.
    answered: int = 0
    base: Scores
    tuned: Scores
    verdict: Literal["better", "worse", "inconclusive"] | None = None
    verdict_text: str = ""
    # What the verdict rests on, and the 95% interval of the tuned model's figure less the base's.
    measure: Measure | None = None
    interval: tuple[float, float] | None = None
    # Where the answers are labels: for each expected one, how often the tuned model gave each answer.
    confusion: dict[str, dict[str, int]] = {}
    labels: tuple[LabelScores, ...] = ()
    sources: tuple[SourceScores, ...] = ()
    samples: tuple[Sample, ...] = ()
    # The answers that tuning improved most, and those that it harmed most.
    wins: tuple[Sample, ...] = ()
    losses: tuple[Sample, ...] = ()
    # The file that holds every answer.
    predictions: str | None = None
    peak_bytes: int | None = None
    findings: tuple[Finding, ...] = ()


class TrainResult(Shown):
    """Measured, apart from `plan`."""

    format_version: int = 1
    out: str
    steps: int
    tokens: int
    train_seconds: float
    # Under DPO and KTO, the time that the starting model took to score the answers before the first step.
    reference_seconds: float = 0.0
    losses: tuple[float, ...]
    # Under GRPO, the mean reward of each step's answers.
    rewards: tuple[float, ...] = ()
    # Steps whose gradients overflowed fp16, and which therefore changed nothing.
    skipped_steps: int
    peak_bytes: int
    plan: Plan
    eval: Evaluation | None
    findings: tuple[Finding, ...]

    def __fspath__(self) -> str:
        """So that a result is accepted wherever its run is."""
        return self.out


class ReportResult(Spec):
    out: str
    # Each setting that is not the same in all the runs, with its value in each.
    differences: dict[str, tuple[Any, ...]]


Phase = Literal[
    "reading",
    "resuming",
    "planning",
    "downloading",
    "identifying",
    "loading",
    "rehearsing",
    "scoring",
    "training",
    "saving",
    "evaluating",
    "checking",
]


class Event(Spec):
    """A line of `events.jsonl`, which leaves out the kinds "plan" and "progress"."""

    format_version: int = 1
    kind: Literal["stage", "finding", "plan", "progress", "step", "held_out", "reading", "end"]
    # Seconds since the Unix epoch.
    time: float
    # A stage is worded for people, and its wording may change. Programs go by its phase.
    stage: str | None = None
    phase: Phase | None = None
    finding: Finding | None = None
    plan: Plan | None = None
    reading: Reading | None = None
    # Steps done, and tokens fed so far. Inside a step they are estimates.
    step: int | None = None
    tokens: int | None = None
    # With `--time`, the steps that the run now aims for, which may differ from its plan's.
    steps: int | None = None
    train_seconds: float | None = None
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    skipped: bool | None = None
    # Of a step's own rows, under the objectives that have them.
    preference_accuracy: float | None = None
    margin: float | None = None
    reward: float | None = None
    answer_tokens: float | None = None
    memory_bytes: int | None = None


# Takes an event's kind, and its other fields by name.
Emit = Callable[..., None]

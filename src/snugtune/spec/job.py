"""What is learned: the model, the data and the recipe."""

import datetime
import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, field_validator

from snugtune.spec.base import Spec
from snugtune.spec.encodings import known_encoding
from snugtune.spec.units import parse_duration

MOST_STEPS = 10**9
Count = Annotated[int, Field(ge=1, le=MOST_STEPS)]
Share = Annotated[float, Field(ge=0, lt=1)]
Objective = Literal["sft", "dpo", "kto", "grpo"]
Language = Annotated[str, Field(pattern=r"^[\w -]{1,40}$")]


def _argument(given: Any) -> tuple[str, Any]:
    """KEY=VALUE, where the value is JSON or else text."""
    name, equals, text = str(given).partition("=")
    if not equals:
        raise ValueError("write it as KEY=VALUE, such as enable_thinking=false")
    with suppress(ValueError, RecursionError):
        return name.strip(), json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return name.strip(), text


class Job(Spec):
    """Every field is a flag of the same name. `None` takes a default from the model or the data."""

    model: str = Field(min_length=1)
    # A branch, tag or commit of a hub model. A run records the commit.
    revision: Annotated[str, Field(min_length=1)] | None = None
    data: str | Annotated[tuple[str, ...], Field(min_length=1, max_length=1000)] | None = None
    # Each source's share of the examples that are trained on.
    weights: tuple[Annotated[float, Field(gt=0, le=10**9)], ...] | None = None
    tokenizer: str | None = None

    # Reading the data
    prompt: str | None = None
    response: str | None = None
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    skip_bad_rows: bool = False
    repair_tokenizer: bool = True
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    max_target_length: Annotated[int, Field(ge=1, le=2**24)] | None = None
    # "all" leaves out held-out examples too, as a job with no limit does.
    drop_long: bool | Literal["all"] = False
    template_arg: dict[str, JsonValue] | None = None
    template_date: datetime.date | None = None
    source_lang: Language | None = None
    target_lang: Language | None = None
    eval: bool = True
    eval_data: str | None = None
    # A share of each source, or from 1 a count.
    held_out: Annotated[float, Field(le=10**9)] | None = None
    # Training rows that are kept for a sweep to choose on, apart from those that are held out for the verdict.
    set_aside: Count | None = None
    split: Literal["hash", "shuffle"] = "hash"

    # The objective. "auto" goes by the data's shape, and a run records what that gave.
    objective: Objective | Literal["auto"] = "auto"
    beta: Annotated[float, Field(ge=0, le=1000)] | None = None
    preference_loss: Literal["sigmoid", "ipo", "normalized"] | None = None
    sft_weight: Annotated[float, Field(ge=0, le=1000)] | None = None
    undesirable_weight: Annotated[float, Field(gt=0, le=1000)] | None = None
    # A built-in one's name, or FILE.py:FUNCTION.
    reward: Annotated[str, Field(min_length=1)] | None = None
    generations: Annotated[int, Field(ge=2, le=1024)] | None = None

    # What is trained
    method: Literal["lora", "full", "galore"] = "lora"
    rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    expert_rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    alpha: Annotated[float, Field(gt=0)] | None = None
    rslora: bool = False
    dora: bool = False
    # The learning rate of LoRA's B, and of DoRA's magnitudes, as a multiple of `lr`.
    lora_plus: Annotated[float, Field(ge=1, le=1024)] | None = None
    targets: tuple[str, ...] | None = None
    # An earlier run's adapter to start from, in place of a fresh one.
    adapter: Annotated[str, Field(min_length=1)] | None = None
    freeze_embeddings: bool = False
    rope_scaling: Annotated[float, Field(ge=1, le=1024)] | None = None

    # The recipe
    lr: Annotated[float, Field(ge=0)] | None = None
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    max_steps: Count | None = None
    # Seconds for the whole command. `epochs` and `max_steps` are then only limits.
    time: Annotated[float, Field(gt=0, le=10**8)] | None = None
    # Not a flag. A run with `time` writes it: for each step at which the run was resized, its new total of steps.
    resized: dict[Annotated[int, Field(ge=0)], Count] | None = None
    batch_size: Count | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Share = 0.05
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    # Left out, it is 1 unless the plan needs to update during backward, which cannot clip. 0 turns it off.
    max_grad_norm: Annotated[float, Field(ge=0)] | None = None
    label_smoothing: Share = 0.0
    dropout: Share | None = None
    lora_dropout: Share = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    # Held-out loss during training
    eval_every: Count | None = None
    keep_best: bool = True
    patience: Count | None = None

    # Choices that may change the result
    quantize: Literal["auto", "none", "nf4", "int8"] = "auto"
    optimizer: Literal["auto", "adamw", "adamw8bit", "adafactor"] = "auto"

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else self.data or ()

    @property
    def is_supervised(self) -> bool:
        return self.objective in ("auto", "sft")

    @property
    def lora_scale(self) -> float:
        assert self.alpha and self.rank
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)

    @property
    def sizings(self) -> dict[int, int]:
        """`resized`, in order. It is void if `max_steps` was changed by hand since."""
        sizes = dict(sorted((self.resized or {}).items()))
        return sizes if sizes and (self.time or sizes[max(sizes)] == self.max_steps) else {}

    @field_validator("time", mode="before")
    @classmethod
    def _as_seconds(cls, value: Any) -> Any:
        if isinstance(value, datetime.timedelta):
            return value.total_seconds()
        return parse_duration(value) if isinstance(value, str) else value

    @field_validator("resized")
    @classmethod
    def _as_a_run_wrote_it(cls, value: dict[int, int] | None) -> dict[int, int] | None:
        if value and (0 not in value or any(done > steps for done, steps in value.items())):
            raise ValueError("this is written by a run with --time, and has been edited since; remove it")
        return value

    @field_validator("data")
    @classmethod
    def _one_source_is_no_list(cls, value: Any) -> Any:
        return value[0] if isinstance(value, tuple) and len(value) == 1 else value

    @field_validator("weights", mode="before")
    @classmethod
    def _split_weights(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("held_out")
    @classmethod
    def _share_or_count(cls, value: float | None) -> float | None:
        if value is not None and (value <= 0 or (value > 1 and value % 1)):
            raise ValueError("give a share such as 0.1 or a count such as 200, or --no-eval for none")
        return value

    @field_validator("template_arg", mode="before")
    @classmethod
    def _split_arguments(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            value = dict(map(_argument, [value] if isinstance(value, str) else value))
        for name in value if isinstance(value, dict) else ():
            if not str(name).isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
                raise ValueError(
                    f"{str(name)[:40]!r} cannot be set; name an argument such as enable_thinking"
                )
        return value or None

    @field_validator("targets", mode="before")
    @classmethod
    def _split_targets(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if value is not None and not value:
            raise ValueError("name at least one layer, or leave it out to adapt all linear layers")
        return value

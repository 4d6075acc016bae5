"""Settings and results of using a tuned model: evaluating and generating."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from snugtune.spec.base import Shown, Spec
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Quantize

USAGE_FILE = "snugtune.json"


class PromptForm(Spec):
    """How a row became a prompt: a template, and then the optional columns, each after a blank line."""

    template: str
    context: tuple[str, ...] = ()


class BaseIdentity(Spec):
    """The model that a run started from."""

    # A digest of every tensor.
    weights: str
    config: dict[str, Any]


class Usage(Spec):
    """What a saved model needs beyond transformers' and PEFT's own files."""

    format_version: Literal[1, 2] = 2
    base: BaseIdentity | None = None
    # What format 1 has in its place: a digest of samples of the weights.
    base_fingerprint: str | None = None
    # Whether the tensors beside an adapter's own replace the base's, as against a head with a few new rows.
    replaces_weights: bool = False
    quantize: Quantize = "none"
    # False for a model of documents, which continues a prompt and does not answer it.
    is_chat: bool = True
    prompt: PromptForm | None = None
    # The only answers that it was trained to give, where those are a small set.
    labels: tuple[str, ...] = ()
    # An export's limit on new tokens. In its generation config, vLLM would hold every request to it.
    answer_limit: Annotated[int, Field(ge=1, le=2**20)] | None = None


class Decoding(Spec):
    """Every field is a flag of the same name."""

    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] | None = None
    beams: Annotated[int, Field(ge=1, le=64)] = 1
    # 0 is greedy.
    temperature: Annotated[float, Field(ge=0)] = 0.0
    # Left out, this and the penalty are the model's own.
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1, le=100)] | None = None
    # Where the answers are labels, allow no other.
    hold_to_labels: bool = True

    @model_validator(mode="before")
    @classmethod
    def _top_p_samples(cls, settings: dict[str, object]) -> dict[str, object]:
        return {"temperature": 1.0, **settings} if "top_p" in settings else settings

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.beams > 1 and self.temperature:
            raise ValueError("a beam search does not sample, so leave out --temperature and --top-p")
        return self


class Answering(Spec):
    # Held-out rows that both models answer. 0 leaves only the loss.
    answers: Annotated[int, Field(ge=0)] | None = None


class Generation(Shown):
    # With several prompts, their answers on a line each.
    text: str
    texts: tuple[str, ...]
    # What a reasoning model wrote before each answer.
    reasoning: tuple[str, ...] = ()
    # Answers that the limit on new tokens cut short.
    hit_limit: int
    peak_bytes: int
    findings: tuple[Finding, ...] = ()

"""All that the rules look at: the script, and what is known of its model and its machine."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from snugtune.doctor.script import Script
from snugtune.spec.diagnosis import ScriptFinding
from snugtune.spec.findings import Severity
from snugtune.spec.model_facts import ModelFacts

Findings = Iterator[ScriptFinding]
T5_TYPES = ("t5", "mt5", "umt5", "longt5")


@dataclass(frozen=True)
class Anatomy:
    """What a model's config tells."""

    facts: ModelFacts
    saved_dtype: str
    parameters: int
    has_separate_head: bool
    modules: tuple[str, ...]
    linear_layers: tuple[str, ...]
    # What PEFT adapts when it is not told.
    usual_targets: tuple[str, ...] | str
    # The old names of an expert's layers that PEFT takes for their stacks, with the targets that mean those.
    expert_layers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Of the weights, in stacks of experts.
    expert_share: float = 0.0


@dataclass(frozen=True)
class Case:
    script: Script
    anatomy: Anatomy | None = None
    # Of the card, where there is one.
    card: str | None = None
    capability: float | None = None
    # Whether the machine was named or is the one at hand, and is no guess.
    is_machine_known: bool = False
    # A card's name may leave its size open, and a post may give the size alone.
    is_size_known: bool = False

    @property
    def is_t5(self) -> bool:
        return self.anatomy.facts.model_type in T5_TYPES if self.anatomy else self.script.sounds_like_t5

    @property
    def is_seq2seq(self) -> bool | None:
        if self.anatomy:
            return self.anatomy.facts.is_seq2seq
        kind = self.script.model_class
        if "Causal" in kind or "LMHead" in kind:
            return False
        return True if "Seq2Seq" in kind or self.script.sounds_like_t5 else None

    @property
    def weights(self) -> str | None:
        """The dtype of the weights that are not quantized, as the trainer gets them."""
        script = self.script
        if script.is_upcast:
            return "fp32"
        if script.weights not in (None, "auto"):
            return script.weights
        if script.weights is None and script.is_older:
            return "fp16" if script.is_quantized else "fp32"
        return self.anatomy.saved_dtype if self.anatomy else None

    def on_this_machine(self, severity: Severity) -> Severity:
        """What holds only for a machine that was guessed is no more than a note."""
        return severity if self.is_machine_known else "note"

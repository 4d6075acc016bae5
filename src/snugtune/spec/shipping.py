"""Settings and results of exporting a run."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from snugtune.spec.base import Spec
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Dtype

UNQUANTIZED = ("f32", "f16", "bf16")
# llama.cpp's types that need no importance matrix.
QUANTS = (
    *(*UNQUANTIZED, "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q5_1", "q4_k_m", "q4_k_s", "q4_0", "q4_1"),
    *("iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


class Shipping(Spec):
    """Every field is a flag of the same name."""

    dtype: Dtype | None = None
    quant: Annotated[str, AfterValidator(str.lower)] | None = None
    adapter_only: bool = False
    prompts: Annotated[int, Field(ge=0, le=10_000)] | None = None
    llama_cpp: str | None = None
    ollama: str | None = None
    push: str | None = None
    public: bool = False

    def check(self, out: Path) -> None:
        """Refuses flags that do not go with each other, or with this kind of export."""
        if self.quant not in (None, *QUANTS):
            raise InputError(
                f"--quant {self.quant} is not a type that snugtune can write.",
                f"Give one of: {', '.join(QUANTS)}.",
            )
        for name in () if is_gguf(out) else ("quant", "prompts", "llama_cpp", "ollama"):
            if getattr(self, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(
                    f"{flag} is for GGUF, and --out names a folder.", "Give --out a name that ends in .gguf."
                )
        if self.public and self.push is None:
            raise InputError("--public applies only to an upload.", "Add: --push USER/NAME")
        if self.ollama is not None and not (out.name.isprintable() and '"' not in out.name):
            raise InputError(
                f"A Modelfile cannot name the file {out.name!r}.",
                "Give an --out with no quotes or control characters.",
            )
        if not self.adapter_only:
            return
        if self.ollama is not None:
            raise InputError("Ollama needs the whole model.", "Leave out --adapter-only or --ollama.")
        if self.quant not in (None, *UNQUANTIZED, "q8_0"):
            raise InputError(f"An adapter cannot be {self.quant}.", "Give --quant f16, bf16, f32 or q8_0.")
        if self.dtype and not is_gguf(out):
            raise InputError(
                "--dtype applies only to merged weights. An adapter is always fp32.", "Leave it out."
            )


def is_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


class HeldOutScores(Spec):
    # Per token, over the start of each expected answer.
    loss: float | None = None
    exact_match: float | None = None
    chrf: float | None = None


class QuantizationCost(Spec):
    """The run and its GGUF on the same held-out rows."""

    examples: int
    run: HeldOutScores
    gguf: HeldOutScores


class Export(Spec):
    out: str
    # Of the merged weights, which a GGUF is made from.
    dtype: Dtype
    quant: str | None = None
    adapter_only: bool = False
    bytes: int
    # Measured between the run and a merged folder, on a short text.
    max_logit_difference: float | None = None
    same_top_token: float | None = None
    # Measured between the run and a GGUF in llama.cpp, as shares of so many prompts.
    prompts: int = 0
    same_prompt_tokens: float | None = None
    same_answers: float | None = None
    same_stops: float | None = None
    held_out: QuantizationCost | None = None
    modelfile: str | None = None
    # The model's name in Ollama and its address on the hub, once it is there.
    ollama: str | None = None
    pushed: str | None = None
    # The command that serves it.
    serve: str | None = None
    # Of the evaluation that ended the run.
    verdict: Literal["better", "worse", "inconclusive"] | None = None
    verdict_text: str = ""
    peak_bytes: int
    findings: tuple[Finding, ...]

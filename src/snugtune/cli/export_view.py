"""An export on a terminal."""

from rich.console import Console

from snugtune.cli.evaluation_view import VERDICT_STYLES, show_table
from snugtune.cli.text import plain
from snugtune.reports.scores import SCORES, Table
from snugtune.spec.shipping import Export, QuantizationCost
from snugtune.spec.units import format_size


def show_export(console: Console, result: Export) -> None:
    what, kind = "adapter" if result.adapter_only else "model", result.quant or result.dtype
    console.print(plain(f"The {what} is in {result.out}: {format_size(result.bytes)} of {kind} weights."))
    if result.max_logit_difference is not None:
        console.print(
            f"Measured after reloading it: logits within {result.max_logit_difference:.1e} of the run's, "
            f"and the same top token at {result.same_top_token:.0%} of a short text's positions."
        )
    if result.prompts:
        console.print(
            f"Measured in llama.cpp on {result.prompts} prompts: {result.same_prompt_tokens:.0%} are tokenized "
            f"as in training, {result.same_answers:.0%} get the run's own greedy answer, "
            f"and {result.same_stops:.0%} stop as the run does."
        )
    if result.held_out:
        _show_cost(console, result.held_out, kind)
    if result.verdict_text:
        console.print(plain(result.verdict_text, VERDICT_STYLES.get(result.verdict or "", "bold yellow")))
    if result.pushed:
        console.print(plain(f"It was uploaded to {result.pushed}"), soft_wrap=True)
    console.print(_introduction(result))
    if result.serve:
        # On one line, so that it can be pasted.
        console.print(plain(f"  {result.serve}", "bold"), soft_wrap=True)


def _show_cost(console: Console, cost: QuantizationCost, kind: str) -> None:
    rows: list[tuple[str, ...]] = [
        (SCORES[name][0], *map(SCORES[name][1].format, (score, getattr(cost.gguf, name))))
        for name, score in cost.run
        if score is not None
    ]
    show_table(console, Table((f"{cost.examples} held out", "run", kind), rows))


def _introduction(result: Export) -> str:
    if result.serve is None:
        return (
            "The usual servers do not load an encoder-decoder, or an adapter of this kind. "
            "The export's README.md shows how to load it in Python."
        )
    if result.ollama:
        return "Ollama now serves it, with an OpenAI-compatible API under /v1. To talk to it:"
    base = " BASE.gguf is your GGUF of the base model." if result.adapter_only and result.quant else ""
    if result.serve.endswith(" -p PROMPT"):
        return f"llama-server does not run encoder-decoders.{base} To get an answer:"
    return f"{base} To serve it with an OpenAI-compatible API:".lstrip()

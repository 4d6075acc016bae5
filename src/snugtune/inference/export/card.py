"""An exported model's README, in the form of a model card on the Hugging Face hub."""

import json
import re
from pathlib import Path

import yaml

from snugtune.data.rewards.builtin import BUILT_IN
from snugtune.inference.export.adapter import last_name, public_base
from snugtune.inference.export.commands import for_gguf
from snugtune.inference.export.files import scales_rope
from snugtune.inference.saved import Saved
from snugtune.spec.job import Job
from snugtune.spec.results import Scores
from snugtune.spec.shipping import Export

# It marks a repository as one that a later upload may replace.
TAG = "snugtune"
_SETTINGS = (
    "method",
    "rank",
    "alpha",
    "lr",
    "epochs",
    "batch_size",
    "max_length",
    "max_target_length",
    "seed",
)
# Each is set only under the objectives that it applies to.
_OF_THE_OBJECTIVE = {"beta", "preference_loss", "sft_weight", "undesirable_weight", "generations"}
_UNLESS_DEFAULT = {
    "rslora",
    "dora",
    "lora_plus",
    "rope_scaling",
    "label_smoothing",
    "source_lang",
    "target_lang",
}
_USE = """\
```python
from transformers import {auto}, AutoTokenizer
{peft}
tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), {model}
{inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens={limit})[0], skip_special_tokens=True))
```"""
_CHAT_INPUTS = """\
messages = [{"role": "user", "content": PROMPT}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""


def model_card(saved: Saved, export: Export) -> str:
    """Cards get published, so a path shows only its last name."""
    usage = saved.usage
    of_adapter = saved.adapter.settings if saved.adapter else {}
    job = saved.request.job if saved.request else Job(model=saved.base_name, **of_adapter)
    base, is_local = public_base(saved)
    front = {
        "library_name": "gguf" if export.quant else "peft" if export.adapter_only else "transformers",
        "tags": [TAG],
        **({} if is_local else {"base_model": base}),
    }
    settings = {
        "base model": base,
        "data": ", ".join(map(last_name, job.sources)),
        **(_objective(job) if saved.request else {}),
        "started from": job.adapter and "an earlier adapter",
    } | job.model_dump(include=set(_SETTINGS), exclude_unset=True)
    settings |= job.model_dump(include=_UNLESS_DEFAULT, exclude_defaults=True)
    settings |= {
        "base model's commit": saved.source.commit if saved.adapter else job.revision,
        "rank of each expert": job.expert_rank,
        "targets": job.targets and ", ".join(job.targets),
        "steps": saved.summary.get("steps"),
        "quantization in training": usage.quantize,
        "prompt template": usage.prompt and usage.prompt.template,
        "added to the prompt, after a blank line": usage.prompt and ", ".join(usage.prompt.context),
        "dtype": export.quant or export.dtype,
    }
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {_code(base)}, {'fine-tuned' if saved.run else 'exported'} with snugtune",
        "The base model's licence applies.",
        *(_in_llama_cpp(saved, export) if export.quant else _in_transformers(saved, export)),
        *_labels(saved),
        "## Settings",
        _table(
            ["Setting", "Value"],
            [[name, _code(each)] for name, each in settings.items() if each not in (None, "")],
        ),
        "## Scores",
        *_scores(saved),
    ]
    if export.max_logit_difference is not None:
        parts.append(
            f"On a short text, its logits were measured within {export.max_logit_difference:.1e} of the run's."
        )
    if export.prompts:
        parts.append(
            f"In llama.cpp, {export.same_answers:.0%} of its greedy answers to {export.prompts} prompts were "
            "measured to be the run's."
        )
    return "\n\n".join(parts) + "\n"


def _objective(job: Job) -> dict[str, object]:
    """Of the user's own reward, neither the file nor the function is named."""
    return {
        "objective": "sft" if job.is_supervised else job.objective,
        "reward": job.reward and (job.reward if job.reward in BUILT_IN else "a function of the author's"),
        **job.model_dump(include=_OF_THE_OBJECTIVE),
    }


def _labels(saved: Saved) -> list[str]:
    text = (
        f"It was trained to answer with one of {len(saved.usage.labels)} labels. snugtune allows no other answer, "
        "also when it scores the model. Other programs let it write anything."
    )
    return [text] if saved.usage.labels else []


def _in_transformers(saved: Saved, export: Export) -> list[str]:
    auto, is_chat = saved.source.model_class.__name__, saved.usage.is_chat and not saved.source.is_seq2seq
    scaled = ', config=FOLDER + "/base_config.json"' * scales_rope(saved)
    adapted = f"PeftModel.from_pretrained({auto}.from_pretrained(BASE{scaled}), FOLDER)"
    use = _USE.format(
        auto=auto,
        peft="from peft import PeftModel\n" * export.adapter_only,
        model=adapted if export.adapter_only else f"{auto}.from_pretrained(FOLDER)",
        inputs=_CHAT_INPUTS if is_chat else 'inputs = tokenizer(PROMPT, return_tensors="pt")',
        limit=saved.answer_limit,
    )
    return ["Load the tokenizer from here, since it may differ from the base model's.", use]


def _in_llama_cpp(saved: Saved, export: Export) -> list[str]:
    return [
        f"Run it with llama.cpp: {_code(for_gguf(saved, Path(Path(export.out).name), export.adapter_only))}"
    ]


def _scores(saved: Saved) -> list[str]:
    found = saved.evaluation
    if found is None:
        return ["The model was not evaluated."]
    caveats = [each.message for each in found.findings if each.code == "losses-not-comparable"]
    if found.trained_examples and found.scored_on == "held-out":
        caveats.append(f"Examples left out, since the model was trained on them: {found.trained_examples:,}.")
    # Findings name files by their paths, so these are said in other words.
    if "eval-overlap" in saved.finding_codes:
        caveats.append("The evaluation's data overlaps the training data, so these scores may be too good.")
    if "trained-rows-unknown" in saved.finding_codes:
        caveats.append("An earlier run may have been trained on some of these rows.")
    rows = [
        [name, *(f"{getattr(model, name):.4g}" for model in (found.base, found.tuned))]
        for name in Scores.model_fields
        if all(isinstance(getattr(model, name), int | float) for model in (found.base, found.tuned))
    ]
    return [
        f"Measured before merging, on {found.examples:,} {found.scored_on} examples, "
        f"of which {found.answered:,} were answered. {found.verdict_text}",
        _table(["Score", "Base", "Tuned"], rows),
        *caveats,
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(value: object) -> str:
    """A user's text on one line, where Markdown reads nothing into it."""
    text = str(value) if str(value).isprintable() else json.dumps(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return fence + space + text.replace("|", "\\|") + space + fence

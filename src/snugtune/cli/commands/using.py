"""The `eval`, `generate` and `export` commands."""

from typing import Annotated, Any

import typer

import snugtune
from snugtune.cli.options import ANSWERS, DATA, MACHINE, METRIC, REWARD, Data, Flag, Json, pins_of, with_flags
from snugtune.cli.streams import open_console, stdout_kept_clean
from snugtune.spec.errors import InputError

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A folder that `snugtune train` wrote, or a PEFT LoRA adapter.")
]

_READING = [
    flag
    for flag in DATA
    if flag.name in ("prompt", "response", "max_length", "max_target_length", "skip_bad_rows", "encoding")
]
_EXPORTING = [
    Flag("quant", str, "The GGUF's type, as llama.cpp names it. Default: f16.", "f16|q8_0|q4_k_m|..."),
    Flag("adapter_only", bool, "Write the LoRA adapter alone, not the merged model."),
    Flag("ollama", str, "Write a Modelfile beside the GGUF, and create this model in Ollama.", "NAME"),
    Flag("push", str, "Upload to this repository on the Hugging Face hub.", "USER/NAME"),
    Flag("public", bool, "Let everybody see what is uploaded. Default: it is private."),
    Flag("prompts", int, "Prompts on which the GGUF is compared with the run. Default: 20."),
    Flag("llama_cpp", str, "Your own checkout of llama.cpp. Default: a pinned one is fetched.", "DIR"),
    Flag(
        "dtype",
        str,
        "The merged weights' type. Default: fp32, unless a GPU tuned a 16-bit model.",
        "fp32|bf16|fp16",
    ),
    *(flag for flag in MACHINE if flag.name == "memory"),
]
_LOADING = [
    Flag("max_new_tokens", int, "Most tokens in an answer. Default: from the answers in the data."),
    Flag("beams", int, "Width of a beam search. Default: 1, which is greedy."),
    Flag("repetition_penalty", float, "Above 1, earlier tokens are less likely. Default: the model's own."),
    Flag("hold_to_labels", bool, "If the answers are a small set of labels, allow only those. Default: yes."),
    Flag("quantize", str, "How to quantize the model on loading. Default: as in the run.", "none|nf4|int8"),
    *(flag for flag in MACHINE if flag.name in ("memory", "ram", "set")),
    *(flag for flag in DATA if flag.name == "template_arg"),
]
_GENERATING = [
    Flag("system", str, "A system prompt.", "TEXT"),
    Flag("temperature", float, "Sample at this temperature. Default: 0, which is greedy."),
    Flag("top_p", float, "Sample from the likeliest tokens that together have this probability."),
    Flag("seed", int, "Seeds the sampling. Default: a new one each time."),
    Flag(
        "encoding",
        str,
        "The encoding of piped prompts, such as cp1252 or shift_jis. Default: detected.",
        "NAME",
    ),
    *(flag for flag in DATA if flag.name in ("tokenizer", "revision")),
]


@with_flags([ANSWERS, METRIC, REWARD, *_READING, *_LOADING])
def evaluate(
    run: Run,
    data: Data = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Where to save the answers. Default: a new file in RUN."),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Compare the tuned model with its base on DATA, or else on the rows that the run held out."""
    from snugtune.cli.evaluation_view import show_evaluation
    from snugtune.cli.run_view import RunDisplay

    options["set"] = pins_of(options)
    with stdout_kept_clean(), RunDisplay(open_console(stderr=True)) as display:
        result = snugtune.evaluate(run, data, out=out, on_event=display, **options)
    print(result.model_dump_json()) if json else show_evaluation(open_console(), result)


@with_flags(_GENERATING + _LOADING)
def generate(
    model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, a model's folder or a hub name.")
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="With none: a chat, or a prompt on each line of a pipe."),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=TEXT", help="A field of the run's prompt template. May be repeated."),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Answer a prompt with the run's own template and stop tokens."""
    options["set"] = pins_of(options)
    fields = dict(each.partition("=")[::2] for each in field or ())
    for each in (each for each in field or () if "=" not in each):
        raise InputError(
            f"--field {each} has no text.", 'Write it as NAME=TEXT, such as --field question="How many?"'
        )
    if fields and prompt is not None:
        raise InputError("PROMPT and --field each give the whole prompt.", "Leave one out.")

    from snugtune.cli.chat import converse

    converse(model, fields or prompt, options, json)


@with_flags(_EXPORTING)
def export(
    run: Run,
    out: Annotated[
        str, typer.Option(metavar="DIR|FILE.gguf", help="A new or empty folder, or a new GGUF file.")
    ],
    json: Json = False,
    **options: Any,
) -> None:
    """Write the model for transformers and vLLM, or as GGUF for llama.cpp and Ollama, and check it."""
    from snugtune.cli.export_view import show_export
    from snugtune.cli.run_view import RunDisplay

    with stdout_kept_clean(), RunDisplay(open_console(stderr=True)) as display:
        result = snugtune.export(run, out, on_event=display, **options)
    print(result.model_dump_json()) if json else show_export(open_console(), result)

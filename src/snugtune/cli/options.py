"""The flags, each described once for all the commands that take it. `spec` checks their values."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from snugtune.spec.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])


class Flag(NamedTuple):
    name: str
    type: Any
    help: str
    metavar: str | None = None


DATA = [
    Flag("revision", str, "A branch, tag or commit of a hub model. Default: main, as it is now.", "NAME"),
    Flag(
        "objective",
        str,
        "auto picks dpo for chosen and rejected answers, kto for true and false labels, and otherwise sft.",
        "auto|sft|dpo|kto|grpo",
    ),
    Flag("prompt", str, 'Template for the prompt, such as "{question} {context}".', "TEMPLATE"),
    Flag("response", str, 'Template for the answer, such as "{answer}".', "TEMPLATE"),
    Flag("encoding", str, "The data's encoding, such as cp1252 or shift_jis. Default: detected.", "NAME"),
    Flag("weights", str, "Each source's share of the examples. Default: by their sizes.", "3,1"),
    Flag(
        "max_length",
        int,
        "Most tokens in an example, or in an encoder-decoder's source. Default: no truncation.",
    ),
    Flag("max_target_length", int, "Most tokens in an encoder-decoder's target, or in a sampled answer."),
    Flag("tokenizer", str, "Where the tokenizer is, when MODEL has none.", "NAME"),
    Flag("eval_data", str, "Data to evaluate on. Default: rows held out from DATA.", "FILE"),
    Flag(
        "held_out", float, "The share of each source to hold out, or a count. Default: 0.05, up to 256.", "N"
    ),
    Flag(
        "set_aside",
        int,
        "Training rows that a sweep keeps for choosing its winner. Default: by the run's length.",
        "N",
    ),
    Flag(
        "split",
        str,
        "Choose held-out rows by a hash of their text, or at random. Default: hash.",
        "hash|shuffle",
    ),
    Flag("eval", bool, "Hold examples out, and compare with the base model. Default: yes."),
    Flag("drop_long", bool, "Drop training examples that are over a limit, instead of truncating them."),
    Flag(
        "template_arg",
        list[str],
        "An argument for the chat template, such as enable_thinking=false. May be repeated.",
        "KEY=VALUE",
    ),
    Flag("template_date", str, "The date that a chat template writes. Default: today.", "YYYY-MM-DD"),
    Flag("source_lang", str, "The language to translate from, such as en. Default: from the data.", "CODE"),
    Flag("target_lang", str, "The language to translate into. Default: from the data.", "CODE"),
    Flag("skip_bad_rows", bool, "Skip and count broken rows, instead of stopping."),
    Flag("repair_tokenizer", bool, "Add tokens for characters that the tokenizer loses. Default: yes."),
    Flag("rope_scaling", float, "Linear RoPE scaling by this factor, for inputs beyond the model's context."),
    Flag("seed", int, "Seeds the split, the data's order, the adapters and dropout. Default: 0."),
]
LEARNING = [
    Flag("method", str, "What is trained: adapters, or every weight. Default: lora.", "lora|full|galore"),
    Flag("rank", int, "The rank of the adapters. Default: 16, or 128 for GaLore's projection."),
    Flag(
        "expert_rank",
        int,
        "The rank of each expert's adapter. Default: --rank divided by the number of active experts.",
    ),
    Flag("alpha", float, "LoRA's scale is alpha divided by the rank. Default: twice the rank."),
    Flag(
        "targets",
        str,
        "The layers to adapt, like PEFT's target_modules, or `experts` or `router`. Default: all but routers.",
        "A,B",
    ),
    Flag("rslora", bool, "rsLoRA: divide alpha by the square root of the rank. Alpha then defaults to 8."),
    Flag("dora", bool, "DoRA: also train the magnitude of each row of an adapted weight."),
    Flag("lora_plus", float, "LoRA+: train the B matrices at this multiple of the learning rate.", "RATIO"),
    Flag("adapter", str, "Go on training this run's adapter. A run as MODEL does the same.", "RUN"),
    Flag("freeze_embeddings", bool, "With full and galore, leave the embedding and the head as they are."),
    Flag(
        "lr", str, "Peak learning rate, or auto to try several. Default: by the model and the method.", "RATE"
    ),
    Flag("epochs", float, "Passes over the data. Default: 1, or 3 with under 1,000 examples."),
    Flag("max_steps", int, "Optimizer steps, in place of --epochs."),
    Flag("time", str, "Size the run so that the whole command ends in this time.", "45min"),
    Flag(
        "batch_size",
        int,
        "Examples in each optimizer step, over all devices. Default: 8, or 16 for encoder-decoders.",
    ),
    Flag("schedule", str, "The learning-rate schedule. Default: linear.", "linear|cosine|constant"),
    Flag("warmup", float, "Share of the steps that warm up. Default: 0.05."),
    Flag("weight_decay", float, "The optimizer's weight decay. Default: 0."),
    Flag("max_grad_norm", float, "Clip gradients to this norm; 0 for never. Default: 1."),
    Flag("label_smoothing", float, "Label smoothing in the supervised loss. Default: 0."),
    Flag(
        "dropout",
        float,
        "Replaces the model's own dropout rates. Default: as in its config, but 0 in DPO, KTO and GRPO.",
    ),
    Flag("lora_dropout", float, "Dropout on the adapters' inputs. Default: 0."),
    Flag(
        "eval_every",
        int,
        "Steps between checks of the held-out loss. Default: five checks in a run.",
        "STEPS",
    ),
    Flag(
        "keep_best",
        bool,
        "Save the model with the best held-out loss, if the last is clearly worse. Default: yes.",
    ),
    Flag(
        "patience", int, "Stop early after this many checks in a row that do not improve the held-out loss."
    ),
]
REWARD = Flag("reward", str, "What scores an answer under GRPO.", "exact|number|sql|FILE.py:FUNCTION")
OBJECTIVE = [
    Flag(
        "beta",
        float,
        "The strength of the KL penalty against the starting model. Default: 0.1, and 0 for GRPO.",
    ),
    Flag("preference_loss", str, "DPO's loss. Default: sigmoid.", "sigmoid|ipo|normalized"),
    Flag("sft_weight", float, "The weight of a supervised loss on DPO's chosen answers. Default: 0."),
    Flag("undesirable_weight", float, "KTO's weight for the rows that are labelled false. Default: 1."),
    REWARD,
    Flag("generations", int, "Answers that GRPO samples for each prompt. Default: 8.", "N"),
]
SAVING = [
    Flag("save_every", int, "Write a checkpoint after this many steps.", "STEPS"),
    Flag("save_minutes", float, "Write a checkpoint after this long. Default: 10."),
    Flag("keep_checkpoints", int, "How many checkpoints to keep. Default: 3."),
    Flag("resume", bool, "Go on with the run in --out, or in the run folder given as MODEL."),
]
INEXACT = [
    Flag(
        "quantize",
        str,
        "auto quantizes only if the job does not fit otherwise, or would be over twice as slow.",
        "auto|none|nf4|int8",
    ),
    Flag(
        "optimizer",
        str,
        "auto uses AdamW, unless that does not fit or would be over twice as slow.",
        "auto|adamw|adamw8bit|adafactor",
    ),
]
MACHINE = [
    Flag(
        "memory",
        str,
        "The memory limit for each device, such as 7GiB or 18GB,22GB. On a CPU, it limits resident memory.",
        "SIZE",
    ),
    Flag("ram", str, "The limit on host RAM, such as 64GB.", "SIZE"),
    Flag("processes", int, "How many devices to train on. Default: the GPUs that help, or one CPU process."),
    Flag(
        "engine",
        str,
        "How the work is shared between devices. Default: auto.",
        "auto|local|ddp|fsdp|deepspeed",
    ),
    Flag(
        "set",
        list[str],
        "Overrule one of the planner's choices, such as dtype=fp32. May be repeated.",
        "KEY=VALUE",
    ),
]
OTHER_MACHINE = [
    Flag("gpu", list[str], "Plan for this card, such as A100-40GB. Repeat it to compare cards.", "NAME"),
    Flag("os", str, "The other machine's system.", "linux|windows|wsl"),
]
ANSWERS = Flag(
    "answers",
    int,
    "How many held-out rows both models answer. 0 measures only the loss.",
    "N",
)
METRIC = Flag(
    "metric",
    list[str],
    "Your own score: a function of an answer and the expected answer. May be repeated.",
    "FILE.py:FUNCTION",
)
TRACK = Flag("track", str, "Also log to these trackers. Default: none.", "tensorboard,wandb")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a model's folder, or a job file.")]
Data = Annotated[str | None, typer.Argument(metavar="[DATA]", help="A file, a folder or a hub data set.")]
MoreData = Annotated[
    list[str] | None,
    typer.Option("--data", metavar="DATA", help="A source of data. Repeat it to train on several."),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, to standard output.")
]
JOB_FLAGS = [*LEARNING, *OBJECTIVE, *INEXACT, *DATA, *MACHINE]


def with_flags(flags: list[Flag]) -> Callable[[Command], Command]:
    """Gives a command that ends in `**options` these flags. One that is not given arrives as None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        for flag in flags:
            spelling = flag.name.replace("_", "-")
            names = f"--{spelling}/--no-{spelling}" if flag.type is bool else f"--{spelling}"
            option = typer.Option(names, help=flag.help, metavar=flag.metavar, show_default=False)
            annotation: Any = Annotated[flag.type | None, option]
            parameters.append(
                inspect.Parameter(
                    flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def sources_of(data: str | None, more: list[str] | None) -> str | list[str] | None:
    return [*([] if data is None else [data]), *more] if more else data


def checked(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Refuses bad options at once, before the seconds that importing torch takes."""
    from snugtune.spec.request import Request

    options = options | {"set": pins_of(options), "gpu": options.get("gpu") or None}
    options["template_arg"] = options.get("template_arg") or None
    Request.of(model, options)
    return options


def pins_of(options: dict[str, Any]) -> dict[str, str] | None:
    pins: dict[str, str] = {}
    for pin in options.get("set") or ():
        key, equals, value = (part.strip() for part in pin.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise InputError(f"--set {pin} has no value.", "Write it as KEY=VALUE, such as --set dtype=fp32.")
        if pins.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} both {pins[key]} and {value}.", "Leave one out.")
    return pins or None

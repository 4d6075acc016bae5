"""What a script shows of its data: its source, its size, and how long its examples may be."""

import re

from snugtune.doctor.script import Script
from snugtune.doctor.values import Options, Thing

_ENCODING_METHODS = ("__call__", "encode", "encode_plus", "batch_encode_plus", "apply_chat_template")
_PADDING_COLLATORS = ("DataCollatorForSeq2Seq", "DataCollatorWithPadding")
_READERS = ("from_json", "from_csv", "from_parquet", "read_csv", "read_json", "load_from_disk")
# Variables that are taken for the length when no call shows one.
_LENGTHS = ("block_size", "context_length", "seq_len", "seq_length", "max_seq_length", "max_length")


def tokenizer_calls(script: Script) -> list[Thing]:
    """Those that make the training data, which come before the trainer unless the script hides them."""
    calls, trainer = script.doings.calls, script.trainer_call
    before = calls[: calls.index(trainer)] if trainer in calls else calls
    return list(filter(_is_tokenizing, before)) or [
        call for call in calls if _is_tokenizing(call) and "max_length" in call.options
    ]


def _is_tokenizing(call: Thing) -> bool:
    if "truncation" in call.options and not call.name.startswith(("from_", "pipeline")):
        return True
    named = call.owner.lineage() if call.owner and call.name in _ENCODING_METHODS else [call]
    return not call.name[:1].isupper() and any(
        each.name.lower().endswith(("tokenizer", "tok")) for each in named
    )


def describe_data(script: Script) -> None:
    _take_source(script)
    if "max_length" not in script.places and script.tool != "Unsloth":
        _take_lengths(script)
    for call in tokenizer_calls(script) + script.calls(*_PADDING_COLLATORS):
        if call.options.get("padding") == "max_length" or call.options.get("pad_to_max_length") is True:
            script.take("pads_to_limit", True, call.place_of("padding"))


def _take_lengths(script: Script) -> None:
    limited = [call for call in tokenizer_calls(script) if call.options.get("max_length") is not None]
    sources = [
        call for call in limited if call.given(0, "text") is not None or "text_target" not in call.options
    ]
    targets = [call for call in limited if "text_target" in call.options] or sources[1:]
    if re.search("Causal|LMHead", script.model_class):
        # A prompt is often tokenized alone too, to find where the answer starts.
        sources.sort(key=lambda call: -length if type(length := call.options["max_length"]) is int else 0)
        targets = []
    for calls, name in ((sources, "max_length"), (targets, "max_target_length")):
        script.take_all(calls[0].options if calls else Options(), {"max_length": name})
    others = [
        *((call.options, "seq_length") for call in script.calls("ConstantLengthDataset")),
        *((call.options, "max_length") for call in script.calls(*_PADDING_COLLATORS)),
        *((call.options, "model_max_length") for call in script.calls("from_pretrained")),
    ]
    if script.trainer != "SFTTrainer":
        variables = script.doings.variables
        spellings = {name.lower(): name for name in variables if type(variables[name]) is int}
        others += [(variables, spellings[name]) for name in _LENGTHS if name in spellings]
    for options, spelling in others:
        if script.max_length is None:
            script.take_all(options, {spelling: "max_length"})
            script.packing |= bool(script.max_length) and spelling.lower() in ("block_size", "seq_length")


def _take_source(script: Script) -> None:
    rows = script.trainer_call.given(3, "train_dataset")
    history = list(rows.lineage()) if isinstance(rows, Thing) else []
    calls = [each for each in history if each.arguments is not None] or script.calls("load_dataset")[:1]
    for call in reversed(calls):
        first = call.given(0, "path")
        if call.name == "load_dataset":
            files = call.options.get("data_files")
            files = files.get("train") if isinstance(files, Options) else files
            subset = call.given(1, "name")
            name = f"{first}:{subset}" if isinstance(first, str) and isinstance(subset, str) else first
            script.take("data", files or name, call.place)
            script.stated.merge(call.options, but=("path", "name", "data_files"))
            split = call.options.get("split")
            if cut := re.fullmatch(r"\w+\[(\d{0,9}):(\d{1,9})\]", split if isinstance(split, str) else ""):
                script.take("examples", int(cut[2]) - int(cut[1] or 0), call.place)
        elif call.name in _READERS:
            script.take("data", first, call.place)
        elif call.name == "select" and isinstance(first, range):
            script.take("examples", first.stop - first.start, call.place)
        elif call.name == "take" and isinstance(first, int):
            script.take("examples", first, call.place)
    script.unresolved.pop("data", None)

"""Labels, special tokens and lengths that teach the model something else than was meant."""

from typing import Any

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.describing.data import tokenizer_calls
from snugtune.doctor.script import Script, finding
from snugtune.doctor.values import Options, Place, Thing

# Families whose tokenizer adds a start token and whose chat template writes one too.
_TWO_STARTS = ("llama", "mistral", "gemma")


def _is_end_token(value: Any) -> bool:
    return isinstance(value, Thing) and value.name in ("eos_token", "eos_token_id")


def _pad_set_to_end(script: Script) -> Place | None:
    for store in script.doings.stores:
        is_tokenizer = isinstance(store.owner, Thing) and "config" not in store.owner.name
        if is_tokenizer and store.name in ("pad_token", "pad_token_id") and _is_end_token(store.value):
            return store.place
    dicts = (each for each in script.doings.dicts if _is_end_token(each.get("pad_token")))
    return next((each.places["pad_token"] for each in dicts), None)


def pad_is_end_token(case: Case) -> Findings:
    script = case.script
    if (place := _pad_set_to_end(script)) is None:
        return
    collators = script.calls("DataCollatorForLanguageModeling", "DataCollatorForCompletionOnlyLM")
    # TRL's collator of the same name masks by position.
    masks_by_id = any(call.owner_name not in ("sft_trainer", "trainer") for call in collators) or (
        script.trainer == "SFTTrainer"
        and not script.packing
        and script.outdated.keys() & {"dataset_text_field", "max_seq_length"}
        and "data_collator" not in script.trainer_call.options
    )
    fix = "Pad with a token of its own, such as tokenizer.unk_token, or make the labels from the attention mask."
    if masks_by_id:
        message = (
            "The pad token is the end token, and the collator takes every pad token out of the loss. "
            "The end token is never trained, so the model does not learn to stop."
        )
        yield finding("pad-is-end-token", "warning", place, message, fix)
    else:
        message = "The pad token is the end token. That is safe only if no label is masked by its token id."
        yield finding("pad-is-end-token", "note", place, message, fix, 0.1)


def trained_padding(case: Case) -> Findings:
    script = case.script
    padded = [call for call in tokenizer_calls(script) if call.options.get("padding") == "max_length"]
    if not padded or script.doings.masks_labels or script.calls("DataCollatorForLanguageModeling"):
        return
    labels = [store.value for store in script.doings.stores if store.name == "labels"]
    labels += [entries["labels"] for entries in script.doings.dicts if "labels" in entries]
    origins = [each for label in labels if isinstance(label, Thing) for each in label.lineage()]
    for call in [call for call in padded if "text_target" in call.options or call in origins][:1]:
        message = (
            'The labels are padded with padding="max_length" and never masked with -100. The model is trained '
            "to write padding, and the loss looks far better than it is."
        )
        fix = "Leave the padding to DataCollatorForSeq2Seq, or set the padded labels to -100."
        yield finding("trained-padding", "warning", call.place_of("padding"), message, fix)


def double_start_token(case: Case) -> Findings:
    script = case.script
    family = case.anatomy.facts.model_type if case.anatomy else (script.model or "").lower()
    for call in tokenizer_calls(script):
        text = call.given(0, "text")
        text = text.arguments[0] if isinstance(text, Thing) and not text.name and text.arguments else text
        is_templated = isinstance(text, Thing) and text.name == "apply_chat_template"
        if is_templated and call.options.get("add_special_tokens") is not False:
            message = (
                "Text from apply_chat_template is tokenized with special tokens. Where the template writes a start "
                "token and the tokenizer adds one, as Llama's, Mistral's and Gemma's do, training sees two."
            )
            is_likely = any(name in family and name in (script.model or name).lower() for name in _TWO_STARTS)
            fix = "Pass add_special_tokens=False."
            yield finding(
                "double-start-token", "warning" if is_likely else "note", call.place, message, fix, 0.3
            )
            return


def marker_search(case: Case) -> Findings:
    for call in case.script.calls("DataCollatorForCompletionOnlyLM")[:1]:
        if isinstance(call.given(0, "response_template"), str):
            message = (
                "The answer is found by searching for a marker's tokens. A marker can tokenize differently in "
                "context, or be cut off, and such a row is then not trained at all."
            )
            fix = "Give SFTTrainer rows with prompt and completion, which it masks by their structure."
            yield finding("marker-search", "warning", call.place, message, fix, 0.5)


def added_tokens(case: Case) -> Findings:
    script = case.script
    additions = [call for call in script.calls("add_tokens", "add_special_tokens") if _new_tokens(call)]
    resizes = script.calls("resize_token_embeddings")
    is_only_padding = all(_new_tokens(call) == ["pad_token"] for call in additions)
    has_own_head = case.anatomy.has_separate_head if case.anatomy else "flan" in (script.model or "").lower()
    if resizes and case.is_t5 and has_own_head:
        message = "Resizing ties this T5's head to its embedding, which throws the trained head away."
        fix = "Leave the call out. The embedding has 28 spare rows, and 100 more for sentinel tokens."
        yield finding("t5-resize", "error", resizes[0].place, message, fix)
    elif additions and not resizes and script.load is not None and not case.is_t5:
        message = "Tokens are added without resizing the embedding, which fails unless it has spare rows."
        fix = "If len(tokenizer) is above the model's vocab_size, call model.resize_token_embeddings(len(tokenizer))."
        yield finding("token-out-of-range", "warning", additions[0].place, message, fix)
    trains_rows = any(map(script.stated.get, ("modules_to_save", "trainable_token_indices")))
    if script.adapter and not (is_only_padding or trains_rows):
        message = "Tokens are added, but the embedding and the head are frozen, so the new rows stay random."
        fix = "List the embedding and the head in LoraConfig(modules_to_save=[...])."
        yield finding("untrained-new-tokens", "warning", additions[0].place, message, fix)


def _new_tokens(call: Thing) -> list[Any]:
    given = call.given(0, "special_tokens_dict", "new_tokens")
    if not isinstance(given, Options):
        return [given]
    return [role for role, token in given.items() if isinstance(token, str | list)]


def too_long(case: Case) -> Findings:
    script, facts = case.script, case.anatomy.facts if case.anatomy else None
    if not (facts and facts.max_positions and script.max_length and "max_length" in script.places):
        return
    if script.max_length > (limit := int(facts.max_positions * (script.rope_scaling or 1))):
        message = f"Examples may have {script.max_length:,} tokens, but the model was built for {limit:,}."
        fix = f"Use a length of {limit} or less"
        if facts.positions_are_learned:
            message += " A longer input stops the run."
        else:
            fix += f", or scale its rotary positions by a factor of {script.max_length / facts.max_positions:.3g}"
        # Otherwise it is only a guess that an example is so long.
        is_sure = facts.positions_are_learned and (script.pads_to_limit or script.packing)
        place = script.place("max_length")
        yield finding("beyond-model-length", "error" if is_sure else "warning", place, message, f"{fix}.")


RULES = pad_is_end_token, trained_padding, double_start_token, marker_search, added_tokens, too_long

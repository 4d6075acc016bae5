"""What transformers, TRL and PEFT call our settings, so that a name from there gets the one that works here."""

from collections.abc import Collection

from snugtune.spec.errors import did_you_mean

_THEIRS = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs num_epochs n_epochs",
    "batch_size": "per_device_train_batch_size train_batch_size gradient_accumulation_steps",
    "max_steps": "steps num_steps",
    "max_length": "max_seq_length max_seq_len max_source_length cutoff_len sequence_len",
    "rank": "r lora_r lora_rank",
    "alpha": "lora_alpha",
    "targets": "target_modules lora_target_modules",
    "rslora": "use_rslora",
    "dora": "use_dora",
    "schedule": "lr_scheduler_type lr_scheduler",
    "warmup": "warmup_ratio warmup_steps",
    "label_smoothing": "label_smoothing_factor",
    "optimizer": "optim",
    "quantize": "load_in_4bit load_in_8bit quantization_config",
    "data": "dataset train_dataset train_file",
    "eval_data": "eval_dataset validation_file",
    "eval_every": "eval_steps",
    "held_out": "test_size val_size val_set_size",
    "keep_best": "load_best_model_at_end",
    "patience": "early_stopping_patience",
    "metric": "compute_metrics metrics",
    "reward": "reward_funcs",
    "generations": "num_generations",
    "tokenizer": "processing_class",
    "out": "output_dir output",
    "save_every": "save_steps",
    "keep_checkpoints": "save_total_limit",
    "resume": "resume_from_checkpoint",
    "track": "report_to",
    "max_new_tokens": "max_tokens max_length",
    "beams": "num_beams",
    "temperature": "do_sample",
    "system": "system_prompt",
}
_DIFFERENCES = {
    "batch_size": "It counts the examples of a whole optimizer step, and the plan splits them to fit memory. ",
    "warmup": "It is a share of the steps, such as 0.05. ",
    "quantize": "It is nf4 or int8, and by default the plan quantizes where that is needed. ",
    "metric": "It is a function of one answer and the expected answer. ",
    "temperature": "A temperature above 0 samples. ",
}
_PLANNED = "bf16 fp16 dtype torch_dtype gradient_checkpointing packing device device_map attn_implementation"


def hint_for(name: str, known: Collection[str], as_flag: bool = False) -> str:
    """Sentences that lead from an unknown setting to a known one, with a trailing space, or nothing."""
    for ours, theirs in _THEIRS.items():
        if ours in known and name in theirs.split():
            spelling = f"--{ours.replace('_', '-')}" if as_flag else ours
            return f"Here that is called {spelling}. {_DIFFERENCES.get(ours, '')}"
    if name in _PLANNED.split() and "set" in known:
        example = "--set dtype=bf16" if as_flag else 'set={"dtype": "bf16"}'
        return (
            f"The plan chooses that, so leave it out. To overrule the plan, pin the choice, as in {example}. "
        )
    return "" if as_flag else did_you_mean(name, known)

"""The libraries' option names, old and new, and the setting of a `Script` that each stands for."""

LOADING = {
    "torch_dtype": "weights",
    "dtype": "weights",
    "attn_implementation": "attention",
    "max_seq_length": "max_length",
}
QUANTIZING = {
    "load_in_8bit": "int8",
    "load_in_4bit": "four_bit",
    "bnb_4bit_compute_dtype": "compute_dtype",
    "bnb_4bit_use_double_quant": "double_quant",
}
ADAPTING = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "targets",
    "modules_to_save": "saved_modules",
    "task_type": "task_type",
}
TRAINING = {
    "per_gpu_train_batch_size": "micro_batch",
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
    "auto_find_batch_size": "finds_batch",
    "num_train_epochs": "epochs",
    "max_steps": "max_steps",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
    "label_smoothing_factor": "label_smoothing",
    "seed": "seed",
    "optim": "optimizer",
    "fp16": "fp16",
    "bf16": "bf16",
    "tf32": "tf32",
    "no_cuda": "use_cpu",
    "use_cpu": "use_cpu",
    "per_gpu_eval_batch_size": "eval_batch",
    "per_device_eval_batch_size": "eval_batch",
    "predict_with_generate": "generates",
    "generation_num_beams": "beams",
    "generation_max_length": "generation_length",
    "max_seq_length": "max_length",
    "max_length": "max_length",
    "packing": "packing",
}
# Of the example scripts that come with transformers, TRL and PEFT, and of those copied from them.
FLAGS = {
    **dict.fromkeys(("model", "model_id", "model_name", "base_model", "model_name_or_path"), "model"),
    **dict.fromkeys(("tokenizer_name", "tokenizer_name_or_path"), "tokenizer"),
    **dict.fromkeys(("dataset_name", "data_path", "train_file"), "data"),
    **dict.fromkeys(("model_max_length", "cutoff_len", "block_size", "max_source_length"), "max_length"),
    **dict.fromkeys(("lora_r", "lora_rank"), "rank"),
    "max_target_length": "max_target_length",
    "val_max_target_length": "generation_length",
    "pad_to_max_length": "pads_to_limit",
    "max_train_samples": "examples",
    "num_beams": "beams",
    "lora_task_type": "task_type",
    "lora_modules_to_save": "saved_modules",
    "use_bnb_nested_quant": "double_quant",
    "lr": "lr",
    "epochs": "epochs",
}
# Variables that are taken for the length when no call shows one.
LENGTH_VARIABLES = ("block_size", "context_length", "seq_len", "seq_length", "max_seq_length", "max_length")

# What transformers 5.27, PEFT 0.22 and TRL 1.20 no longer accept, and what took its place.
GONE = {
    "arguments": {
        "evaluation_strategy": "eval_strategy",
        "warmup_ratio": "warmup_steps, which takes a share too",
        "group_by_length": 'train_sampling_strategy="group_by_length"',
        "per_gpu_train_batch_size": "per_device_train_batch_size",
        "per_gpu_eval_batch_size": "per_device_eval_batch_size",
        "no_cuda": "use_cpu",
        "adafactor": 'optim="adafactor"',
        "sharded_ddp": "fsdp",
        "include_inputs_for_metrics": 'include_for_metrics=["inputs"]',
        "include_tokens_per_second": "include_num_input_tokens_seen",
        "push_to_hub_token": "hub_token",
        "dispatch_batches": "accelerator_config",
        "split_batches": "accelerator_config",
        "max_seq_length": "SFTConfig(max_length=...)",
        **dict.fromkeys(("overwrite_output_dir", "logging_dir", "save_safetensors", "use_mps_device"), ""),
        **dict.fromkeys(("fp16_opt_level", "fp16_backend", "half_precision_backend"), ""),
    },
    "trainer": {
        "tokenizer": "processing_class",
        "max_seq_length": "SFTConfig(max_length=...)",
        **{
            name: f"SFTConfig({name}=...)"
            for name in (
                "dataset_text_field",
                "packing",
                "dataset_num_proc",
                "dataset_kwargs",
                "neftune_noise_alpha",
            )
        },
    },
    "loading": {
        "load_in_8bit": "quantization_config=BitsAndBytesConfig(load_in_8bit=True)",
        "load_in_4bit": "quantization_config=BitsAndBytesConfig(load_in_4bit=True)",
        "use_flash_attention_2": 'attn_implementation="flash_attention_2"',
    },
    "peft": {"prepare_model_for_int8_training": "prepare_model_for_kbit_training"},
    "trl": {
        "DataCollatorForCompletionOnlyLM": "SFTConfig(completion_only_loss=True)",
        "setup_chat_format": "SFTConfig(chat_template_path=...)",
    },
    "transformers": {"AdamW": "torch.optim.AdamW"},
}
# What they still accept, with a warning.
DEPRECATED = {
    "arguments": {
        "gradient_checkpointing": "activation_checkpointing",
        "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    },
    "loading": {"torch_dtype": "dtype"},
}
# These went before TRL began to checkpoint and use bf16 unasked.
EARLY_TRL = {"max_seq_length", "dataset_text_field", "packing", "tokenizer", "evaluation_strategy"}

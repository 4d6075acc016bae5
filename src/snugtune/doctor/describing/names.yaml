# Other trainers' keys, each with the setting of a `Script` that it stands for, and their own defaults.
# They are those of transformers 5.27, PEFT 0.22, TRL 1.20, Unsloth 2026.10, Axolotl 0.21 and LLaMA-Factory 0.9.5.
# Of two keys for one setting, the later one wins.
loading: {
  torch_dtype: weights, dtype: weights, attn_implementation: attention, max_seq_length: max_length,
  load_in_8bit: int8, load_in_4bit: four_bit, bnb_4bit_compute_dtype: compute_dtype,
  bnb_4bit_use_double_quant: double_quant}
adapting: {
  r: rank, lora_alpha: alpha, lora_dropout: lora_dropout, target_modules: targets, modules_to_save: saved_modules,
  task_type: task_type, use_dora: dora, use_rslora: rslora}
training: {
  per_gpu_train_batch_size: micro_batch, per_device_train_batch_size: micro_batch, auto_find_batch_size: finds_batch,
  gradient_accumulation_steps: accumulation, num_train_epochs: epochs, max_steps: max_steps, learning_rate: lr,
  lr_scheduler_type: schedule, warmup_ratio: warmup, warmup_steps: warmup, weight_decay: weight_decay, seed: seed,
  max_grad_norm: max_grad_norm, label_smoothing_factor: label_smoothing, optim: optimizer, fp16: fp16, bf16: bf16,
  tf32: tf32, no_cuda: use_cpu, use_cpu: use_cpu, per_device_eval_batch_size: eval_batch, packing: packing,
  predict_with_generate: generates, generation_num_beams: beams, generation_max_length: generation_length,
  max_seq_length: max_length, max_length: max_length, beta: beta, loss_type: loss, rpo_alpha: sft_weight,
  undesirable_weight: undesirable_weight, num_generations: generations, max_completion_length: max_target_length,
  loraplus_lr_ratio: lora_plus}
# Of the example scripts that come with transformers, TRL and PEFT, and of those copied from them.
flags: {
  model: model, model_id: model, model_name: model, base_model: model, model_name_or_path: model,
  tokenizer_name: tokenizer, tokenizer_name_or_path: tokenizer, dataset_name: data, data_path: data, train_file: data,
  model_max_length: max_length, cutoff_len: max_length, block_size: max_length, max_source_length: max_length,
  max_target_length: max_target_length, val_max_target_length: generation_length, pad_to_max_length: pads_to_limit,
  max_train_samples: examples, num_beams: beams, lora_r: rank, lora_rank: rank, lora_target_modules: targets,
  lora_task_type: task_type, lora_modules_to_save: saved_modules, use_bnb_nested_quant: double_quant, lr: lr,
  epochs: epochs}

# A config belongs to the first tool whose marks it or its command has. Its `keys` are read after those above.
# `spelling` turns the words of a fix into the tool's own.
tools:
  LLaMA-Factory:
    marks: [finetuning_type, lora_target, template, pref_beta, quantization_bit, llamafactory-cli]
    keys: {
      stage: objective, cutoff_len: max_length, lora_target: targets, additional_target: saved_modules,
      max_samples: examples, val_size: held_out, neat_packing: packing, pref_beta: beta, pref_loss: loss,
      double_quantization: double_quant, pref_ftx: sft_weight, kto_rejected_weight: undesirable_weight}
    defaults: {max_length: 2048, targets: all-linear, checkpointing: true, double_quant: true, lr: 5.0e-5}
    spelling: {
      gradient_checkpointing=False: 'disable_gradient_checkpointing: true', load_in_4bit=True: 'quantization_bit: 4',
      gradient_checkpointing=True: 'disable_gradient_checkpointing: false', '"all-linear"': 'lora_target: all'}
  Axolotl:
    marks: [sequence_len, lora_target_linear, base_model, axolotl]
    keys: {
      tokenizer_config: tokenizer, sequence_len: max_length, micro_batch_size: micro_batch, num_epochs: epochs,
      eval_batch_size: eval_batch, lr_scheduler: schedule, optimizer: optimizer, sample_packing: packing,
      pad_to_sequence_len: pads_to_limit, val_set_size: held_out, peft_use_dora: dora, peft_use_rslora: rslora,
      rl: objective, dpo_beta: beta, rl_beta: beta, trl.beta: beta, dpo_loss_type: loss, trl.loss_type: loss,
      kto_undesirable_weight: undesirable_weight, trl.num_generations: generations,
      trl.max_completion_length: max_target_length}
    defaults: {max_length: 512, micro_batch: 1, epochs: 1.0, schedule: cosine, warmup: 0.03, double_quant: true}
    spelling: {
      per_device_train_batch_size: micro_batch_size, per_device_eval_batch_size: eval_batch_size, optim=: optimizer=}
  TRL:
    marks: [use_peft, model_name_or_path]
    adapter_defaults: {rank: 16, alpha: 32.0, lora_dropout: 0.05}
  Unsloth:
    defaults: {max_length: 2048, rank: 16, alpha: 16.0, targets: all-linear, checkpointing: true}
    # It rewrites TRL's config classes.
    trl_defaults: {
      micro_batch: 4, accumulation: 2, lr: 5.0e-5, warmup: 0.1, weight_decay: 0.001, seed: 3407, optimizer: adamw_8bit}
# The defaults of TRL's trainers, which Axolotl uses too.
objectives:
  sft: {lr: 2.0e-5}
  dpo: {lr: 1.0e-6, beta: 0.1, max_length: 1024}
  kto: {lr: 1.0e-6, beta: 0.1, max_length: 1024}
  grpo: {lr: 1.0e-6, beta: 0.0, generations: 8, max_target_length: 512}

# What the libraries no longer accept, and what took its place.
gone:
  arguments: {
    evaluation_strategy: eval_strategy, warmup_ratio: 'warmup_steps, which also takes a ratio', no_cuda: use_cpu,
    group_by_length: 'train_sampling_strategy="group_by_length"', adafactor: 'optim="adafactor"', sharded_ddp: fsdp,
    per_gpu_train_batch_size: per_device_train_batch_size, per_gpu_eval_batch_size: per_device_eval_batch_size,
    include_inputs_for_metrics: 'include_for_metrics=["inputs"]', push_to_hub_token: hub_token,
    include_tokens_per_second: include_num_input_tokens_seen, dispatch_batches: accelerator_config,
    split_batches: accelerator_config, max_seq_length: SFTConfig(max_length=...), overwrite_output_dir, logging_dir,
    save_safetensors, use_mps_device, fp16_opt_level, fp16_backend, half_precision_backend}
  trainer: {
    tokenizer: processing_class, max_seq_length: SFTConfig(max_length=...), packing: SFTConfig(packing=...),
    dataset_text_field: SFTConfig(dataset_text_field=...), dataset_num_proc: SFTConfig(dataset_num_proc=...),
    dataset_kwargs: SFTConfig(dataset_kwargs=...), neftune_noise_alpha: SFTConfig(neftune_noise_alpha=...)}
  loading: {
    load_in_8bit: quantization_config=BitsAndBytesConfig(load_in_8bit=True),
    load_in_4bit: quantization_config=BitsAndBytesConfig(load_in_4bit=True),
    use_flash_attention_2: 'attn_implementation="flash_attention_2"'}
  peft: {prepare_model_for_int8_training: prepare_model_for_kbit_training}
  trl: {
    DataCollatorForCompletionOnlyLM: SFTConfig(completion_only_loss=True),
    setup_chat_format: SFTConfig(chat_template_path=...)}
  transformers: {AdamW: torch.optim.AdamW}

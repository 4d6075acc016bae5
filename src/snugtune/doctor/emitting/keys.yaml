# What `--emit` makes of a key that no setting of the job stands for. A key that is not here counts as a difference.
# These do not change what is learned. Each word is a regular expression for the start of a key's last part.
harmless:
  precision: (torch_)?dtype bf16 fp16 tf32 b?float16 pure_bf16 load_in_ bnb_ use_bnb double_quant llm_int8
    quantization_(bit|config|type) embeddings_skip_upcast upcast_
  kernels: attn_impl (\w+_)?attention$ flash_attn use_flash lora_\w+_kernel \w*liger cut_cross use_unsloth use_cache
    torch_compile (use_)?vllm fast_inference max_lora_rank padding_free pad_to_ pad_token precompute_ref
  machine: device_map low_cpu (max|gpu)_memory \w*(gradient|activation)_checkpointing activation_offload deepspeed fsdp
    ddp_ local_rank use_cpu no_cuda torch_empty auto_find dataloader_ preprocessing_ dataset_(num_proc|processes)
  records: output_dir saves?_ overwrite_ cache_dir dataset_prepared hub_ push_to_hub (hf_\w*)?token$ log(ging)?_ debug
    report_to run_name (use_)?(wandb|mlflow|swanlab|tensorboard) plot_loss disable_tqdm strict loss_watchdog include_\w*tokens
  evaluation: eval(s|uation)?_ per_device_eval do_(train|eval|predict) dataset_test compute_metrics preprocess_logits
    predict_with generation_(num_beams|max_length) metric_for greater_is load_best
  read elsewhere: model(_name|_type|_init_kwargs)?$ pretrained_model base_model_config is_\w+_model tokenizer args$
    processing_class trust_remote peft_config use_(peft|lora) lora$ (lora_)?task_type inference_mode random_state
    full_finetuning finetune_vision train_dataset dataset_dir remove_unused label_names max_seq_length
  detected in the data: ds_type formatting$ ranking tags roles$ message_(field_role|field_content|property) (ms|om)_hub
# Values that ask for what snugtune does anyway. For any other key, those are null, false, 0 and an empty value.
usual: {
  adam_beta1: [0.9], adam_beta2: [0.999], adam_epsilon: [1.0e-8], bias: [none], init_lora_weights: [true],
  model_revision: [main], revision: [main], finetuning_type: [full], enable_thinking: [true], temperature: [1],
  split: [train], dataset_train_split: [train], weight: [1], shuffle_merged_datasets: [true],
  chat_template: [tokenizer_default], type: [chat_template, chat_template.default, completion], train_on_eos: [turn],
  field_messages: &chat [messages, conversations, conversation], messages: *chat, dataset_text_field: [text],
  field_chosen: [chosen], chosen: [chosen], field_rejected: [rejected], rejected: [rejected], tools: [tools],
  kto_tag: [label, kto_tag], system: [system], history: [history], roles_to_train: [[assistant]],
  assistant_only_loss: [true], completion_only_loss: [true], ignore_pad_token_for_loss: [true],
  finetune_language_layers: [true], finetune_attention_modules: [true], finetune_mlp_modules: [true],
  excess_length_strategy: [drop, truncate], desirable_weight: [1], kto_chosen_weight: [1], kto_desirable_weight: [1],
  scale_rewards: [true, group], num_iterations: [1], top_p: [1], disable_dropout: [true],
  plugins: [[axolotl.integrations.liger.LigerPlugin], [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]]}
# Why the commonest differences matter, by the key or by the setting that it stands for.
reasons:
  packing: snugtune's batch size counts examples, not packed rows. Multiply batch_size by the examples in a row.
  template: &template snugtune uses the chat template of the model's tokenizer. Check it with `snugtune data`.
  chat_template: *template
  type: This format has its own wording. snugtune uses the model's chat template, unless you set prompt and response.
  train_on_inputs: &answers snugtune computes the loss on the answers only.
  train_on_prompt: *answers
  split: &split snugtune reads the whole train split. Save the rows that you want to a file, and name that as the data.
  dataset_train_split: *split
  examples: *split
  adapter_name_or_path: &adapter To go on from an adapter, name it as `adapter` in the job file.
  lora_model_dir: *adapter
  enable_thinking: 'Add `template_arg: {enable_thinking: false}` to the job file.'
  saved_modules: snugtune trains no whole layers beside an adapter.
  other: The doctor knows no setting of snugtune's that does the same.
  unknown: Its value could not be worked out, so check the job file.
  unknown data: The data set's file was not found. Give dataset_info.json too, or pass --data.
# Differences that no key shows by itself.
hidden:
  trainer: [the training loop, The doctor does not follow what a loop of your own computes.]
  preparation: [the code that prepares the data, 'Save the prepared rows to a file, or set prompt and response.']
  prompts: [the loss on the prompts, 'TRL trains on the whole of a conversation, and snugtune on its answers only.
    They agree on plain text, and on data with prompt and completion columns.']
  split: [the choice of a split, *split]
  data: [some of the data, Name it in the job file as data or eval_data.]
  schedule: [the schedule, 'snugtune has linear, cosine and constant schedules, and the job has the nearest.']
  warmup: [the warmup, The job needs it as a share of all steps. Pass --data or --examples.]
  optimizer: [the optimizer, snugtune trains with AdamW or Adafactor.]
  reward: [reward_funcs, 'Give `train` a built-in reward or one function, as in --reward rewards.py:score.']
  lora_dropout: [lora_dropout, snugtune's DoRA has no dropout.]
  loss: [the kind of loss, The job has the objective's usual loss.]
  adapter: [the kind of adapter, The job trains LoRA instead.]
  targets: [some target modules, 'snugtune adapts no embedding or head, and adapts all other layers if none is named.']
  experts: [the layout of the experts' adapters, 'PEFT doubles the rank of gate_up_proj, and may adapt the routers.']
  freezes_others: [the frozen layers, The job trains every layer.]
  tokenizer: [the changes to the tokenizer, The job uses the tokenizer and its chat template as they are published.]
  guesses: [what the doctor had to guess, Check the method and the objective in the job file.]

# Failures that show in a log. A pattern is in lower case and starts with plain text, which keeps the search quick.
# A rule that finds the same fault in a script gives the same fix.
- code: out-of-memory
  patterns: [cuda out of memory, 'cuda error: out of memory', cublas_status_alloc_failed, outofmemoryerror]
  cause: The card ran out of memory.
  fix: Lower per_device_train_batch_size and raise gradient_accumulation_steps, turn on gradient checkpointing,
    shorten the inputs, or load the model in 4 bits.
- code: out-of-memory
  patterns: [no executable batch size found]
  cause: auto_find_batch_size lowered the batch size to zero, so even one example does not fit the card.
  fix: A smaller batch cannot help. Turn on gradient checkpointing, shorten the inputs, or load the model in 4 bits.
- code: out-of-memory
  patterns: [some modules are dispatched on the cpu or the disk]
  cause: The weights do not fit the card even when they are quantized, or another program holds its memory.
  fix: Free the card, use 4 bits instead of 8, or choose a smaller model.
- code: device-map-with-data-parallel
  patterns: [must have its parameters and buffers on device, 'zero-3 is not compatible with[^\n]{0,60}device_map',
    'can.t train a model that has been loaded (?:with `device_map|in 8-bit[^\n]{0,40}(?:multiple|different))',
    device_ids and output_device arguments only work with single-device, 'at least two devices, cuda:\d+ and cuda:\d',
    'is on cuda:\d+, different from other tensors on cuda:']
  cause: The model's layers are spread over several cards, while the trainer expects a whole copy on each.
  fix: 'For a copy on each card, launch with torchrun and pass device_map={"": PartialState().process_index}, or no
    device_map under ZeRO-3 or FSDP. To spread the layers, keep device_map="auto" and start one process with python.'
- code: wrong-device
  patterns: ['at least two devices, (?:cpu and|cuda:\d+ and cpu)', 'is on cpu, different from other tensors on']
  cause: A batch, or a layer that device_map="auto" had no room for, stayed on the CPU.
  fix: Move each batch with .to(model.device), and check that model.hf_device_map names no cpu or disk.
- code: nan-outputs
  patterns: [probability tensor contains either]
  cause: The logits were NaN or infinite during sampling. Either the activations overflowed fp16, which 8-bit layers
    also compute in, or training diverged.
  fix: Load the model in bf16 or fp32, and not in 8 bits. If that does not help, train with a lower learning rate.
- code: nan-outputs
  patterns: ['loss[''"]?[:=] ?[''"]?nan\b', 'loss.: .?0(?:\.0+)?.?, .grad_norm.: .?nan', loss scale already at minimum]
  cause: The loss or the gradients became NaN, because fp16 overflowed or the learning rate is too high.
  fix: Train in bf16 or fp32, or lower the learning rate.
- code: fp16-weights
  patterns: [attempting to unscale fp16 gradients]
  cause: fp16=True needs the trained weights in fp32, and they were loaded in fp16.
  fix: Load the model with dtype=torch.float32, or use bf16. With LoRA, get_peft_model keeps the adapters in fp32.
- code: mixed-dtypes
  patterns: ['_unscale_cuda"? not implemented for .bfloat16', 'expected scalar type (?:half|bfloat16|float) but found']
  cause: Two floating-point types met in one operation.
  fix: Use the same 16-bit type for dtype, bnb_4bit_compute_dtype and the trainer. Choose bf16 on a card of compute
    capability 8.0 or later, and fp16 on an older one.
- code: torch-lacks-card
  patterns: [no kernel image is available, is not compatible with the current pytorch installation]
  cause: This build of torch, or of an extension, has no code for the card.
  fix: For a new card, install the newest torch. For a P40 or a V100, run
    pip install "torch<2.15" --index-url https://download.pytorch.org/whl/cu126
- code: host-ram
  patterns: ['killed(?<![^\n]killed)[ \t]*(?:\n|$)', 'killed(?<=\d killed)  ', 'exitcode ?:? -9\b', 'oom[-_ ]?kill',
    'return code = -9\b', 'exit code 137\b', 'signal 9 \(sigkill', signals.sigkill, 'out of memory: kill',
    'defaultcpuallocator: (?:can.t allocate|not enough) memory', crashed after using all available ram]
  cause: The process was killed, which nearly always means that the host ran out of RAM. Each process loads its own
    copy of the model, and an offloaded AdamW takes 16 bytes or more for each parameter.
  fix: Load the model in 16 bits, start fewer processes, offload less, or train an adapter.
- code: bf16-unsupported
  patterns: [your setup doesn't support bf16, device does not support bfloat16, bfloat16 is only supported on]
  cause: The run asked for bf16, as TRL does by default, on a machine that does not have it.
  fix: Pass bf16=False, with fp16=True on an older card or use_cpu=True on a CPU.
- code: flash-unsupported
  patterns: [flashattention only supports ampere, does not support flash attention]
  cause: Flash attention needs a card of compute capability 8.0 or later, and a model that supports it.
  fix: Pass attn_implementation="sdpa".
- code: int8-unsupported
  patterns: [cublaslt ran into an error]
  cause: An 8-bit matrix multiplication failed on this card.
  fix: Use BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), which runs on cards as old as the P40.
- code: no-input-gradients
  patterns: [does not require grad and does not have a grad_fn, none of the inputs have requires_grad=true]
  cause: No gradient reaches the trained weights. Re-entrant checkpointing loses it when the embeddings are frozen.
  fix: 'Call model.enable_input_require_grads(), or pass gradient_checkpointing_kwargs={"use_reentrant": False}.'
- code: unmatched-target
  patterns: ['target modules[^\n]{0,300}not found in the base model']
  cause: No layer of the model has a name that target_modules lists.
  fix: Pass target_modules="all-linear".
- code: quantized-without-adapter
  patterns: [cannot perform fine-tuning on purely quantized models]
  cause: Quantized weights cannot be trained.
  fix: Add model = get_peft_model(model, LoraConfig(target_modules="all-linear")), or load the model unquantized.
- code: token-out-of-range
  patterns: [srcindex < srcselectdimsize, index out of range in self]
  cause: A token's id or position is past the end of its embedding table.
  fix: Call model.resize_token_embeddings(len(tokenizer)) after adding tokens, and truncate to the model's length.
- code: skipped-steps
  severity: note
  patterns: ['overflow! rank \d+ skipping step']
  cause: The fp16 gradients overflowed, and the step was skipped. A few such steps at the start are normal.
  fix: If they go on, train in bf16. A trial that has only such steps has not tested the optimizer's memory.

"""What is said of a fault whether it is found in a script or in a log."""

COPIES_OR_SPLIT = (
    'Choose one. For a copy on each card, launch with torchrun and pass device_map={"": PartialState().process_index}, '
    'or no device_map under ZeRO-3 or FSDP. For a split, keep device_map="auto" and start one process with python.'
)
FP32_TRAINED_WEIGHTS = (
    "Load the model with dtype=torch.float32, or use bf16. With LoRA, "
    "get_peft_model keeps the adapters in fp32."
)
ONE_DTYPE = (
    "Use one 16-bit type for dtype, bnb_4bit_compute_dtype and the trainer: "
    "bf16 from capability 8.0, else fp16."
)
NF4 = 'Use BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), which runs from capability 6.0.'
INPUT_GRADIENTS = 'Call model.enable_input_require_grads(), or checkpoint with {"use_reentrant": False}.'
ADD_ADAPTER = (
    'Add model = get_peft_model(model, LoraConfig(target_modules="all-linear")), or load it unquantized.'
)
T5_OVERFLOWS = (
    "T5 was trained in bf16, and its activations pass 65,504, the largest number in fp16, "
    "which 8-bit layers use too."
)
T5_PRECISION = "Use bf16=True and dtype=torch.bfloat16 from capability 8.0. On an older card, use fp32."

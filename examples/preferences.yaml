# DPO, which the data's shape selects. The data is not shipped: it is Intel's pairs of model-written answers to
# OpenOrca prompts, from huggingface.co/datasets/Intel/orca_dpo_pairs. Run:
#     snugtune train examples/preferences.yaml pairs.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A short run that a CPU can do, with a higher rate than the default. Leave these out for a whole one.
max_length: 256
epochs: 1
lr: 0.0002
held_out: 60

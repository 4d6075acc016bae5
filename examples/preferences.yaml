# DPO, which the data's shape selects. The data is not shipped: it is Intel's pairs of model-written answers to
# OpenOrca prompts, from huggingface.co/datasets/Intel/orca_dpo_pairs. Run:
#     snugtune train examples/preferences.yaml pairs.jsonl
model: google/flan-t5-small
# A short run that a CPU can do. Leave these out for a whole one.
max_length: 128
max_target_length: 64
epochs: 1
batch_size: 8
held_out: 80

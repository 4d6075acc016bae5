# GRPO: a small chat model learns to give the right number within a few tokens. Run:
#     snugtune train examples/sums.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sums.jsonl
objective: grpo
reward: number
max_target_length: 12
batch_size: 4
max_steps: 30
lr: 0.0003
held_out: 100

# GRPO: a model that has seen only a few answers learns the rest from whether its queries find the right rows. Run:
#     snugtune train examples/sql.yaml --max-steps 20 --held-out 100 --out runs/start
#     snugtune train examples/reward.yaml
model: runs/start
data: sql.jsonl
prompt: "Write SQL for {context}: {question}"
response: "{answer}"
held_out: 100
objective: grpo
reward: sql
batch_size: 8
max_steps: 20

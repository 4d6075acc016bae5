# The demo. Every key is a flag of `snugtune train`, and flags override it.
model: google/flan-t5-small
data: sql.jsonl
prompt: "Write SQL for {context}: {question}"
response: "{answer}"
epochs: 2
lr: 0.002

# Following instructions. The data is not shipped: it is Databricks' Dolly (CC BY-SA 3.0), from
# huggingface.co/datasets/databricks/databricks-dolly-15k, with its own column names or with Alpaca's. Run:
#     snugtune train examples/instructions.yaml dolly.json
model: google/flan-t5-small
max_length: 256
max_target_length: 128
batch_size: 8
# A short run. Pass --epochs for a whole one.
max_steps: 20

# A base model learns to take a turn in a chat and then stop. The data is not shipped: it is OASST1 (Apache-2.0),
# from huggingface.co/datasets/OpenAssistant/oasst1, as conversations or as its raw messages or trees. Run:
#     snugtune train examples/chat.yaml oasst_train.jsonl
model: HuggingFaceTB/SmolLM2-135M
# Short conversations, whole: a cut answer has no end token, and short ones show the most endings for their time.
max_length: 192
drop_long: true
batch_size: 8
# A short run, which needs a higher rate than the default. Pass --epochs and --lr 2e-4 for a whole one.
max_steps: 32
lr: 0.001

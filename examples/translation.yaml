# English to Romanian. The data is not shipped: it is WMT16's newsdev2016, from github.com/rsennrich/wmt16-scripts.
# Put it in a folder called wmt_en_ro, as train.source and train.target (and val.* to be scored on), and run:
#     snugtune train examples/translation.yaml wmt_en_ro
model: google-t5/t5-small
# The words that t5-small was pre-trained with.
prompt: "translate English to Romanian: {source}"
response: "{target}"
# A short run. Pass --epochs for a whole one.
max_steps: 30

"""From files to records, to tokens with loss masks, to packed batches. Nothing here imports torch."""

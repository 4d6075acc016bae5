"""From records to token ids with loss masks, cut to length, cached and split."""

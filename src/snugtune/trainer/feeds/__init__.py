"""From the rows of a step to the micro-batches that its objective needs."""

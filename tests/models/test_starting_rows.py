"""Where the head's rows start for repaired tokens."""

import pytest
import torch
from tiny import open_job

from snugtune.ops.device import Device
from snugtune.spec.setup import Setup
from snugtune.step.engines.building import build_engine
from snugtune.step.engines.group import Group

NEW, UNKNOWN = [5, 9], 2


@pytest.mark.parametrize(
    ("family", "method", "is_started"),
    [
        *(("flan-t5", "lora", True), ("t5", "lora", True), ("flan-t5", "full", True)),
        # A tied row would also change what is read, and a causal model's new token is its end token.
        *(("t5", "full", False), ("llama", "lora", False)),
    ],
)
def test_new_tokens_start_as_likely_as_the_unknown_one(tiny_model, family, method, is_started):
    job, source = open_job(tiny_model(family), method=method)
    plain, started = (
        build_engine(source, job, Setup(), Device("cpu"), Group(), tuple(NEW), unknown).network
        for unknown in (None, UNKNOWN)
    )
    hidden_TD = torch.randn(3, plain.head.output.weight.shape[1])
    with torch.no_grad():
        expected = plain.head.logits(hidden_TD)
        if is_started:
            expected[:, NEW] = expected[:, [UNKNOWN]]
        torch.testing.assert_close(started.head.logits(hidden_TD), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(*(each.model.get_input_embeddings().weight for each in (plain, started)))

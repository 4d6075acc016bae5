"""The census on the types that are used most: parity with PEFT, a plan, NF4, export and reload, and generation."""

import census
import pytest
from tiny import slow

# One of each kind: dense, hybrid, multimodal, encoder-decoder and a mixture.
KINDS = "qwen3 qwen3_5 gemma4 bart gpt_oss".split()
OTHERS = """
    llama qwen2 mistral ministral3 gemma2 gemma3 phi3 phi gpt2 gpt_neox olmo3 granite smollm3 lfm2 falcon_h1 m2m_100
    qwen3_5_moe deepseek_v3
""".split()


@pytest.mark.parametrize("model_type", [*KINDS, *map(slow, OTHERS)])
def test_it_takes_the_fast_path_and_passes_every_check(model_type):
    expected = {"type": model_type, "path": "fast", "reason": ""} | dict.fromkeys(census.CHECKS, "")
    assert census.examine(model_type) == expected

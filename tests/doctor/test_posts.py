"""A pasted post is read for all that it says, and what it leaves open is no error."""

import pytest

import snugtune
from snugtune.doctor.cards import mentioned_card
from snugtune.doctor.reading.files import Material

TRAINER = "It dies. My code:\n\ntrainer = SFTTrainer(model, max_seq_length=LIMIT, peft_config=adapter)\n\n"
QUANTIZED = 'model = AutoModelForCausalLM.from_pretrained("./none/llama", load_in_4bit=True)\n'


@pytest.mark.parametrize(
    ("below", "length"),
    [
        ("Settings:\nK = 1024\nLIMIT = 8 * K", 8192),
        ("```python\nLIMIT: int = 300\n```", 300),
        ("Here LIMIT = 4096, as in the guide.", 4096),
        ("where LIMIT is 600.", 600),
        ("LIMIT = 500\nLIMIT = 700", 500),
        ("where LIMIT is 8k.", None),
        ("where LIMIT is 8,192.", None),
    ],
)
def test_a_constant_below_the_code_is_used(read, write, below, length):
    script = read(write(TRAINER + below, "post.txt"))
    assert (script.max_length, "max_length" in script.unresolved) == (length or 1024, length is None)


def test_a_config_below_the_code_is_used_and_a_constant_above_it_wins(read, write):
    script = read(write(f"LIMIT = 64\n{TRAINER}LIMIT = 32\nadapter = LoraConfig(r=5)", "post.md"))
    assert (script.max_length, script.rank) == (64, 5)


@pytest.mark.parametrize(
    ("words", "card", "is_size_known"),
    [
        ("I have an A100 with 80 GB.", "A100-80GB", True),
        ("On an 80GB A100. The A100 is new.", "A100-80GB", True),
        ("It is a V100. It has 32GB of VRAM.", "V100-32GB", True),
        ("An A100. GPU 0 has a total capacity of 79.15 GiB", "A100-80GB", True),
        ("My RTX 3080 (10GB) is too small.", "RTX3060-12GB", True),
        ("On a T4 it takes 11 GB.", "T4", True),
        ("A V100 with 32 GB RAM.", "V100-16GB", False),
        ("An A100 runs out at 38 GB.", "A100-40GB", False),
    ],
)
def test_a_card_s_size_is_taken_only_where_it_is_stated(write, words, card, is_size_known):
    (material := Material()).read(write(words, "post.txt"))
    mention = mentioned_card(material)
    assert (mention.gpu.name, mention.is_size_known) == (card, is_size_known)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "gib", "severity"), [("an A100", 39.5, "note"), ("a 6GB GPU", 6, "error")])
def test_running_out_is_an_error_only_on_a_card_of_known_size(
    write, tiny_model, no_plan, monkeypatch, card, gib, severity
):
    monkeypatch.setattr("snugtune.doctor.pricing.memory_rules._cure", lambda replay: "")
    eager = "model_init_kwargs=dict(attn_implementation='eager')"
    arguments = f"SFTConfig(max_length=16384, gradient_checkpointing=False, {eager})"
    post = write(f"I have {card}.\nSFTTrainer({tiny_model('llama')!r}, {arguments})", "post.txt")
    diagnosis = snugtune.diagnose(post)
    assert diagnosis.estimate.hardware.memory_bytes / 2**30 == pytest.approx(gib, rel=0.01)
    assert [each.severity for each in diagnosis.findings if each.code == "out-of-memory"] == [severity]


def test_an_excerpt_with_no_adapter_gets_a_question(emit, write):
    code = (
        f"from transformers import Trainer\n{QUANTIZED}Trainer(model, TrainingArguments(learning_rate=8e-4))"
    )
    diagnosis, job = emit(write(f"Part of my code:\n{code}", "post.txt"))
    assert {each.severity for each in diagnosis.findings} == {"note"}
    assert any(each.message.endswith("?") for each in diagnosis.findings)
    assert job["method"] == "lora" and "what the doctor had to guess" in diagnosis.emitted.differences
    assert {each.severity for each in snugtune.diagnose(write(code)).findings} >= {"error", "warning"}

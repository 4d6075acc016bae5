"""The objectives that learn from feedback, on a card."""

import pytest
from feedback import begun_feed, labelled, pairs, save_rows, step_of
from tiny import assert_same, has_flash

import snugtune
from snugtune.machine.detect import why_no_compiler
from snugtune.spec.setup import Setup

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("rows", "method"), [(pairs, "lora"), (labelled, "full")])
def test_a_step_with_the_fused_kernels_is_the_cpus(tiny_model, tmp_path, rows, method):
    if reason := why_no_compiler(snugtune.hardware()):
        pytest.skip(reason)
    folder, data = tiny_model("llama3"), save_rows(tmp_path / "rows.jsonl", rows(3))
    on_card = begun_feed(
        folder, data, Setup(attention="efficient", kernels="triton"), device="cuda", method=method
    )
    assert_same(step_of(on_card), step_of(begun_feed(folder, data, method=method)), 1e-3)


def test_flash_attention_shares_a_pairs_prompt(tiny_model, tmp_path):
    if not has_flash():
        pytest.skip("needs flash attention")
    folder, data = tiny_model("llama3"), save_rows(tmp_path / "rows.jsonl", pairs(3))
    setup = Setup(attention="flash", dtype="fp16", storage="fp16", shared_prefix=4)
    assert_same(
        step_of(begun_feed(folder, data, setup, device="cuda")), step_of(begun_feed(folder, data)), 0.03
    )


def test_grpo_samples_the_same_answers_with_graphs_and_without(tiny_model, tmp_path):
    def run(replays):
        return snugtune.train(
            tiny_model("llama3"),
            pairs(2),
            objective="grpo",
            reward=lambda completion_ids: [sum(ids) % 7 for ids in completion_ids],
            generations=2,
            max_target_length=12,
            max_steps=2,
            lr=0.05,
            eval=False,
            set={"dtype": "fp32", "sampling_graphs": replays},
            out=tmp_path / str(replays),
        )

    replayed, plain = run(True), run(False)
    assert replayed.plan.setup.sampling_graphs and not plain.plan.setup.sampling_graphs
    assert "graphs-failed" not in {each.code for each in replayed.findings}
    assert (replayed.rewards, replayed.tokens) == (plain.rewards, plain.tokens)

"""Each objective's loss and gradients against TRL's trainer on the same tokens, and T5's against plain PyTorch."""

import numpy as np
import peft
import pytest
import torch
import transformers
from feedback import begun_feed, labelled, pairs, save_rows, step_of
from tiny import PADDED, assert_same, auto_class
from torch.nn import functional

from snugtune.objectives.grpo import advantages_of
from snugtune.spec.setup import Setup

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ROWS = 6
SETUPS = {
    "one batch": Setup(attention="cpu"),
    "small batches": Setup(micro_batch_tokens=90, loss_chunk=5, checkpointed_layers=1, shared_prefix=4),
    "stock": Setup(path="stock", attention="eager", micro_batch_tokens=250),
}


def stock_model(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()


def lora_for(feed):
    is_lora = feed.order.job.method == "lora"
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear") if is_lora else None


def take_weights(model, feed):
    """Gives the model's tensors that the feed's engine trains, by their names there."""
    named = {name.removesuffix(".default.weight"): each for name, each in model.named_parameters()}
    ours = feed.engine.network.trained_parameters()
    for name, value in ours.items():
        named[name].data = value.detach().clone()
    return {name: named[name] for name in ours}


def tuned_model(folder, feed):
    model = stock_model(folder)
    if lora := lora_for(feed):
        peft.get_peft_model(model, lora).eval()
    return model, take_weights(model, feed)


def trl_trainer(kind, folder, feed, tmp_path, rows, trainer=None, **settings):
    model = stock_model(folder)
    more = {"ref_model": stock_model(folder)} if feed.order.job.method == "full" and kind != "GRPO" else {}
    config = getattr(trl, f"{kind}Config")(
        tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings
    )
    made = getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=feed.data.tokenizer,
        peft_config=lora_for(feed),
        **more,
        **(trainer or {}),
    )
    made.model.train()
    return made, take_weights(model, feed)


def backward(loss, named):
    loss.backward()
    return loss.item(), {name: each.grad for name, each in named.items()}


def answer_of(sequence):
    return sequence[0][sequence[1]].tolist()


DPO_CASES = [
    ({}, {}),
    ({"preference_loss": "ipo", "beta": 0.5}, {"loss_type": ["ipo"], "beta": 0.5}),
    ({"preference_loss": "normalized", "beta": 2}, {"loss_type": ["sigmoid_norm"], "beta": 2}),
    ({"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ({"method": "full"}, {}),
]


@pytest.mark.parametrize(("ours", "theirs"), DPO_CASES, ids=str)
def test_dpo(tiny_model, tmp_path, ours, theirs):
    folder, data = tiny_model("llama3"), save_rows(tmp_path / "pairs.jsonl", pairs(ROWS))
    feeds = [begun_feed(folder, data, setup, **ours) for setup in SETUPS.values()]
    trainer, named = trl_trainer("DPO", folder, feeds[0], tmp_path, pairs(ROWS), **theirs)
    corpus, features = feeds[0].data.train, []
    for row in range(ROWS):
        chosen, rejected = map(answer_of, corpus.sequences(row))
        prompt = corpus.prompt_and_answer(row)[0].tolist()
        features.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    expected = backward(trainer.compute_loss(trainer.model, trainer.data_collator(features)), named)
    assert abs(expected[0] - np.log(2)) > 0.003
    for feed in feeds:
        assert_same(step_of(feed), expected)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_kto(tiny_model, tmp_path, method):
    folder, data = tiny_model("llama3"), save_rows(tmp_path / "labelled.jsonl", labelled(ROWS))
    feeds = [
        begun_feed(folder, data, each, method=method, undesirable_weight=1.5) for each in SETUPS.values()
    ]
    trainer, named = trl_trainer("KTO", folder, feeds[0], tmp_path, labelled(ROWS), undesirable_weight=1.5)
    corpus, reference, rows = feeds[0].data.train, feeds[0]._references[0], np.arange(ROWS)
    mismatched = reference.mismatched(rows)
    features = [
        {
            "prompt_ids": corpus.prompt_and_answer(row)[0].tolist(),
            "completion_ids": answer_of(corpus.example(row)),
            "KL_completion_ids": answer_of(mismatched.example(row)),
            "label": not corpus.bad[row],
        }
        for row in rows
    ]
    # A few steps up the mismatched answers' likelihood, or the KL would be clamped to zero and go unchecked.
    batch = trainer.data_collator(features)
    for _ in range(3):
        labels = batch["KL_input_ids"].masked_fill(batch["KL_completion_mask"] == 0, -100)
        loss = trainer.model(
            batch["KL_input_ids"], attention_mask=batch["KL_attention_mask"], labels=labels
        ).loss
        for each, gradient in zip(
            named.values(), torch.autograd.grad(loss, list(named.values())), strict=True
        ):
            each.data -= 0.3 * gradient
    expected = backward(trainer.compute_loss(trainer.model, batch), named)
    for feed in feeds:
        feed.engine.restore((f"weights/{name}", each.detach()) for name, each in named.items())
        assert feed._references[0].divergence(rows) > 0.1
        assert_same(step_of(feed), expected)


def made_up_rollout(feed):
    """Three groups of four: one with no spread, and one that has an answer twice."""
    random = np.random.default_rng(0)
    prompts = [feed.data.train.prompt_and_answer(row)[0] for row in np.arange(3).repeat(4)]
    answers = [random.integers(3, 200, random.integers(1, 9)).tolist() for _ in prompts]
    answers[9] = answers[8]
    return prompts, answers, np.array([[0.0, 1, 0.5, 3], [0.1, 0.1, 0.1, 0.1], [1, 1, 0, 0]])


@pytest.mark.parametrize("settings", [{}, {"beta": 0.5}, {"method": "full"}], ids=str)
def test_grpo(tiny_model, tmp_path, settings):
    folder, data = tiny_model("llama3"), save_rows(tmp_path / "pairs.jsonl", pairs(3))
    common = {"objective": "grpo", "reward": "exact", "generations": 4, "max_target_length": 8}
    feeds = [begun_feed(folder, data, setup, **common, **settings) for setup in SETUPS.values()]
    prompts, answers, rewards = made_up_rollout(feeds[0])

    def rollout(_prompts, _trainer):
        return {
            "prompt_ids": [each.tolist() for each in prompts],
            "completion_ids": answers,
            "logprobs": None,
        }

    trainer, named = trl_trainer(
        "GRPO",
        folder,
        feeds[0],
        tmp_path,
        [{"prompt": "?"}] * 3,
        {"reward_funcs": lambda **_: rewards.ravel().tolist(), "rollout_func": rollout},
        num_generations=4,
        per_device_train_batch_size=12,
        beta=settings.get("beta", 0.0),
    )
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "?"}] * 12)
    expected = backward(trainer.compute_loss(trainer.model, inputs), named)
    for feed in feeds:
        batches = feed.batches(prompts, answers, advantages_of(rewards))
        assert sum(len(each.lengths) for each in batches) == (12 if "beta" in settings else 7)
        assert_same(step_of(feed, batches, sum(map(len, answers))), expected)


def likelihood(model, prompt, answer):
    prompt, answer = (torch.tensor(np.array(each)).long()[None] for each in (prompt, answer))
    if model.config.is_encoder_decoder:
        logits = model(input_ids=prompt, labels=answer).logits[0]
    else:
        logits = model(input_ids=torch.cat([prompt, answer], 1)).logits[0, prompt.shape[1] - 1 : -1]
    return -functional.cross_entropy(logits, answer[0], reduction="sum")


@pytest.mark.parametrize(
    ("family", "setup", "method"),
    [
        ("flan-t5", Setup(micro_batch_tokens=60), "lora"),
        ("flan-t5", Setup(), "full"),
        ("flan-t5", SETUPS["stock"], "lora"),
        ("bart", Setup(), "lora"),
        ("qwen3.5", Setup(), "lora"),
        ("gemma2", Setup(), "full"),
        ("bloom", Setup(**PADDED, micro_batch_tokens=250), "lora"),
    ],
)
def test_dpo_on_other_kinds_of_model(tiny_model, tmp_path, family, setup, method):
    folder = tiny_model(family)
    feed = begun_feed(folder, save_rows(tmp_path / "pairs.jsonl", pairs(4)), setup, method=method)
    (model, named), start, corpus, loss = tuned_model(folder, feed), stock_model(folder), feed.data.train, 0
    for row in range(4):
        prompt = corpus.prompt_and_answer(row)[0]
        chosen, rejected = (
            likelihood(model, prompt, answer) - likelihood(start, prompt, answer).detach()
            for answer in map(answer_of, corpus.sequences(row))
        )
        loss -= functional.logsigmoid(0.1 * (chosen - rejected)) / 4
    assert_same(step_of(feed), backward(loss, named), 3e-4)


def test_kto_and_grpo_on_t5(tiny_model, tmp_path):
    folder, rows = tiny_model("flan-t5"), np.arange(ROWS)
    feed = begun_feed(folder, save_rows(tmp_path / "labelled.jsonl", labelled(ROWS)))
    (model, named), start, corpus = tuned_model(folder, feed), stock_model(folder), feed.data.train

    def ratios(corpus):
        parts = map(corpus.prompt_and_answer, rows)
        return torch.stack([likelihood(model, *each) - likelihood(start, *each).detach() for each in parts])

    gains = 0.1 * (ratios(corpus) - ratios(feed._references[0].mismatched(rows)).mean().clamp(min=0).detach())
    loss = (1 - torch.where(torch.tensor(corpus.bad), -gains, gains).sigmoid()).mean()
    assert_same(step_of(feed), backward(loss, named))

    data = save_rows(tmp_path / "pairs.jsonl", pairs(3))
    feed = begun_feed(folder, data, objective="grpo", reward="exact", generations=4)
    (model, named), (prompts, answers, rewards) = tuned_model(folder, feed), made_up_rollout(feed)
    advantages, count = advantages_of(rewards), sum(map(len, answers))
    terms = zip(advantages.ravel(), prompts, answers, strict=True)
    _, gradients = backward(-sum(weight * likelihood(model, *pair) for weight, *pair in terms) / count, named)
    loss = -(advantages.ravel() * list(map(len, answers))).sum() / count
    assert_same(step_of(feed, feed.batches(prompts, answers, advantages), count), (loss, gradients))

"""rsLoRA, DoRA and LoRA+ against untouched transformers with PEFT."""

import peft
import pytest
import torch
import transformers
from peft.optimizers import create_loraplus_optimizer
from spoiling import cut_at
from tiny import assert_same, auto_class, make_corpus, make_step, micro_batches, slow

import snugtune
from snugtune.data.packing import Batch
from snugtune.data.prepare import prepare
from snugtune.models.source import ModelSource
from snugtune.models.stock import own_logits
from snugtune.ops.device import Device
from snugtune.spec.request import Request
from snugtune.spec.setup import Setup

SHAPES = [(9, 4), (3, 17), (1, 1), (14, 2)]
SETUPS = {
    "joined": Setup(join_projections=True, recompute_elementwise=True),
    "lean": Setup(checkpointed_layers=9, feed_forward_tile=16, streamed_layers=2, micro_batch_tokens=30),
    "stock": Setup(path="stock", attention="eager"),
}
DORA, RSLORA = {"dora": True}, {"rslora": True}


def load(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()


def loss_of(model, corpus):
    batch = Batch.of(corpus, range(len(corpus)))
    logits = own_logits(model.eval(), batch, Device("cpu"))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels))


def twin_in_peft(folder, step):
    """With our A and B, and its own first magnitudes. Gives its trained parameters by our names."""
    job, ours = step.network.runtime.job, step.network.trained_parameters()
    settings = {"use_dora": job.dora, "use_rslora": job.rslora, "target_modules": "all-linear"}
    model = peft.get_peft_model(load(folder), peft.LoraConfig(r=4, lora_alpha=8, **settings))
    theirs = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): each
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    with torch.no_grad():
        for name, each in theirs.items():
            if "magnitude" not in name:
                each.copy_(ours[name])
    return model, theirs


def gradients_of(parameters):
    return {name: each.grad for name, each in parameters.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "setup", "settings"),
    [
        *((family, "joined", DORA) for family in ("flan-t5", "llama", "gpt2")),
        *((family, "lean", DORA | RSLORA) for family in ("flan-t5", "llama")),
        *(("llama", setup, RSLORA) for setup in ("joined", "stock")),
        slow("qwen3.5", "joined", DORA),
    ],
)
def test_the_loss_and_gradients_are_pefts(tiny_model, family, setup, settings):
    step = make_step(tiny_model(family), SETUPS[setup], **settings)
    corpus = make_corpus(SHAPES, step.network.model.config.is_encoder_decoder)
    model, theirs = twin_in_peft(tiny_model(family), step)
    (expected := loss_of(model, corpus)).backward()
    loss, _ = step.accumulate(micro_batches(corpus, SETUPS[setup]), 0.0, 0).tolist()
    assert_same(
        (loss, gradients_of(step.network.trained_parameters())), (expected.item(), gradients_of(theirs))
    )


@pytest.mark.parametrize(("setup", "settings"), [("joined", DORA), ("stock", {})])
def test_lora_plus_updates_as_pefts_optimizer_does(tiny_model, setup, settings):
    step = make_step(tiny_model("llama"), SETUPS[setup], lora_plus=8, **settings)
    corpus, ours = make_corpus(SHAPES, False), step.network.trained_parameters()
    model, theirs = twin_in_peft(tiny_model("llama"), step)
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8)
    before = {name: each.detach().clone() for name, each in ours.items()}
    for _ in range(2):
        step.accumulate(micro_batches(corpus, SETUPS[setup]), 1e-3, 0)
        step.update()
        loss_of(model, corpus).backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, start in before.items():
        assert (ours[name] - theirs[name]).norm() < 0.02 * (theirs[name] - start).norm(), name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("flan-t5", DORA | RSLORA | {"lora_plus": 4}),
        slow("gpt2", DORA),
        slow("qwen3-moe", RSLORA),
    ],
)
def test_a_run_resumes_and_loads_and_merges_with_the_same_loss(
    tiny_model, pairs_file, tmp_path, family, settings
):
    given, run = (tiny_model(family), pairs_file), tmp_path / "run"
    job = {"max_steps": 4, "lr": 0.01, "answers": 0, "set": {"dtype": "fp32"}, **settings}
    whole = snugtune.train(*given, out=tmp_path / "whole", **job)
    cut_at(3, *given, out=run, save_every=2, **job)
    result = snugtune.train(run, resume=True)
    assert (result.losses, result.eval.tuned.loss) == (whole.losses, whole.eval.tuned.loss)

    written = Request.of(run / "job.yaml", {}).job
    corpus = prepare(written, ModelSource.open(written).facts).held_out
    snugtune.export(run, tmp_path / "merged")
    assert loss_of(load(given[0]), corpus).item() == pytest.approx(result.eval.base.loss, rel=1e-5)
    for model in (peft.PeftModel.from_pretrained(load(given[0]), run / "model"), load(tmp_path / "merged")):
        assert loss_of(model, corpus).item() == pytest.approx(result.eval.tuned.loss, rel=1e-5)
    assert result.eval.tuned.loss < 0.99 * result.eval.base.loss


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"lora_dropout": 0.1}, "--lora-dropout"),
        ("llama", {"method": "full"}, "no meaning"),
        ("llama", {"set": {"path": "stock"}}, "stock path"),
        ("llama", {"engine": "fsdp", "processes": 2}, "fsdp"),
        ("qwen3-moe", {}, "experts"),
    ],
)
def test_dora_is_refused_where_it_would_be_wrong(tiny_model, family, settings, message):
    with pytest.raises(snugtune.InputError, match=message):
        snugtune.plan(tiny_model(family), dora=True, max_length=32, **settings)

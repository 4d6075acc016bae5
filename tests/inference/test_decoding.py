"""Cached decoding over the fast path's layers, against transformers' own `generate`."""

import numpy as np
import pytest
import torch
import transformers
from tiny import FAST_FAMILIES, PADDED, VOCAB, auto_class, make_corpus, make_step, open_job

from snugtune.data.packing import Batch
from snugtune.inference.evaluation.losses import example_losses
from snugtune.inference.generation.decoding import Decoder
from snugtune.inference.generation.generate import Batching, Generator
from snugtune.inference.generation.search import chooser
from snugtune.inference.serving.footprint import Demand, passing_bytes
from snugtune.inference.serving.placing import PlacedLoader, Placement
from snugtune.models.assemble import assemble
from snugtune.models.weights.checkpoint import Checkpoint
from snugtune.ops.device import Device
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.setup import Setup
from snugtune.spec.using import Decoding

PROMPTS = [np.random.default_rng(n).integers(3, VOCAB, n) for n in (3, 17, 1, 9, 12, 6)]
# So many that a random model's answers end at various lengths.
STOPS = tuple(range(1, VOCAB, 9))
LIMIT = 12


def generator_of(folder, setup=None, devices=("cpu",), placement=None, rows=64):
    job, source = open_job(folder, method="full")
    setup, devices, checkpoint = (
        setup or Setup(),
        [Device.named(name) for name in devices],
        Checkpoint(folder),
    )
    placement = placement or Placement(0, (source.layer_count,))
    loader = PlacedLoader(source, setup, devices, checkpoint, placement) if setup.path != "stock" else None
    network = assemble(source, job, setup, devices[0], checkpoint, (), loader=loader).eval()
    network.backbone.place(placement.of_layers(devices))
    return Generator(network, placement.of_layers(devices), Batching(rows, 10**6), source.facts, STOPS)


def answers(generator, **decoding):
    found = {}
    for batch in generator.answers(PROMPTS, Decoding(max_new_tokens=LIMIT, **decoding)):
        found |= batch
    return [found[number] for number in range(len(PROMPTS))]


def stock_model(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, attn_implementation="eager"
    )


def stock_answers(folder, beams, **settings):
    model = stock_model(folder)
    options = {
        "max_new_tokens": LIMIT,
        "num_beams": beams,
        "eos_token_id": STOPS,
        "forced_eos_token_id": None,
        **settings,
    }
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()[
            1 if model.config.is_encoder_decoder else ids.shape[1] :
        ]
        for ids in (torch.tensor(prompt)[None] for prompt in PROMPTS)
    ]


@pytest.mark.parametrize("family", [name for name in FAST_FAMILIES if name not in ("bart", "qwen3.5")])
@torch.no_grad()
def test_cached_logits_are_those_of_transformers_forward_on_each_whole_sequence(tiny_model, family):
    model, tail = stock_model(tiny_model(family)), [7, 300, 41, 9, 112, 65, 5]

    def expected(prompt):
        if model.config.is_encoder_decoder:
            return model(
                torch.tensor(prompt)[None], decoder_input_ids=torch.tensor([[0, *tail]]), use_cache=False
            ).logits[0]
        return model(torch.tensor([[*prompt, *tail]])).logits[0, len(prompt) - 1 :]

    expected_PTV = torch.stack([expected(prompt) for prompt in PROMPTS])
    for kernel in ("math",) if family == "gemma2" else ("math", "cpu"):
        generator = generator_of(tiny_model(family), Setup(attention=kernel, micro_batch_tokens=20))
        decoder, going = Decoder.of(generator.network, generator.devices, 6, len(tail) + 1), list(range(6))
        torch.testing.assert_close(decoder.start(PROMPTS), expected_PTV[:, 0], atol=1e-4, rtol=1e-4)
        for step, token in enumerate(tail, 1):
            if rows := {2: [0, 5, 2, 3, 4], 4: [3, 3, 0, 1]}.get(step):
                decoder.keep(rows)
                going = [going[row] for row in rows]
            logits = decoder.advance([token] * len(going))
            torch.testing.assert_close(logits, expected_PTV[going, step], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
def test_greedy_and_beam_search_in_batches_agree_with_transformers_on_each_prompt(tiny_model, family):
    generator = generator_of(tiny_model(family), rows=9)
    greedy, searched = answers(generator), answers(generator, beams=3)
    assert greedy == stock_answers(tiny_model(family), beams=1) and len(set(map(len, greedy))) > 1
    assert searched == stock_answers(tiny_model(family), beams=3) != greedy
    penalized = stock_answers(tiny_model(family), beams=1, repetition_penalty=3.0)
    assert answers(generator, repetition_penalty=3) == penalized != greedy


@pytest.mark.parametrize(
    ("family", "setup"),
    [("opt", {"path": "stock", "attention": "sdpa"}), ("bart", {}), ("qwen3.5", {}), ("bloom", PADDED)],
)
def test_other_architectures_are_batched_by_transformers(tiny_model, family, setup):
    generator = generator_of(tiny_model(family), Setup(**setup))
    assert answers(generator) == stock_answers(tiny_model(family), beams=1)
    assert (
        answers(generator, temperature=5, seed=1)
        == answers(generator, temperature=5, seed=1)
        != answers(generator)
    )


@pytest.mark.parametrize("family", ["flan-t5", "gemma3", "bart"])
@pytest.mark.parametrize("quantize", ["none", "nf4", "int8"])
def test_streaming_and_splitting_change_no_token(tiny_model, family, quantize):
    setup = Setup(quantize=quantize, stream_from="disk")
    expected = answers(generator_of(tiny_model(family), setup))
    for placement in (Placement(4, (0, 0)), Placement(1, (1, 2))):
        assert answers(generator_of(tiny_model(family), setup, ("cpu", "cpu"), placement)) == expected


@pytest.mark.gpu
@pytest.mark.two_cards
@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
def test_on_gpus_a_split_changes_no_token(tiny_model, family):
    devices = "cuda:0", "cuda:1"
    placement = Placement(1, (1, 2 if family == "flan-t5" else 1))
    generator = generator_of(tiny_model(family), Setup(attention="efficient"), devices, placement)
    assert answers(generator) == stock_answers(tiny_model(family), beams=1)


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
def test_decoding_gives_the_memory_efficient_kernel_what_it_takes(tiny_model, family):
    """PyTorch's plain attention stands in for the card's, after the conditions that its launcher checks."""
    query_counts = []

    def stand_in(q, k, v, bias, _log_sums, rate=0.0, is_causal=False, *, scale=None):
        assert q.shape[:2] == k.shape[:2] == v.shape[:2] and not rate
        assert all(x.stride(-1) == 1 and all(n % 8 == 0 for n in x.stride()[:-1]) for x in (q, k, v))
        if bias is not None:
            assert bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype
            assert all(
                step % 16 == 0 for step, n in zip(bias.stride()[:3], bias.shape, strict=False) if n > 1
            )
        query_counts.append(q.shape[2])
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, 0, is_causal, scale=scale)
        return mixed, *[torch.empty(0)] * 3

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", stand_in, "CPU")
        found = answers(generator_of(tiny_model(family), Setup(attention="efficient")), beams=2)
    assert found == stock_answers(tiny_model(family), beams=2) and query_counts[-1] <= 2


def test_sampling_follows_the_temperature_and_keeps_to_the_nucleus():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().repeat(20_000, 1)

    def shares(**settings):
        return np.bincount(chooser(Decoding(seed=0, **settings))(logits.clone()), minlength=4) / len(logits)

    assert shares(temperature=0.5) == pytest.approx((logits[0] * 2).softmax(0), abs=0.01)
    assert shares(top_p=0.7) == pytest.approx([0, 2 / 3, 0, 1 / 3], abs=0.01)
    assert shares(temperature=1e-30).tolist() == shares().tolist() == [0, 1, 0, 0]
    with pytest.raises(SnugtuneError, match="not finite"):
        chooser(Decoding(temperature=1))(torch.tensor([[0, torch.nan]]))


@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
def test_a_t5_that_passes_the_range_of_fp16_samples_as_it_does_in_fp32(tiny_model, tmp_path, quantize):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_model("flan-t5"))
    peaks = []
    for block in (*model.encoder.block, *model.decoder.block):
        dense = block.layer[-1].DenseReluDense
        dense.wi_1.weight.data *= 300
        dense.wo.weight.data *= 300
        dense.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
    model(input_ids=torch.tensor(PROMPTS[1])[None], labels=torch.tensor(PROMPTS[0])[None])
    assert max(peaks) > 65_504
    model.save_pretrained(tmp_path)
    narrow, wide = (
        answers(
            generator_of(str(tmp_path), Setup(dtype=dtype, storage=dtype, quantize=quantize)),
            temperature=0.1,
            seed=0,
        )
        for dtype in ("fp16", "fp32")
    )
    assert [each[0] for each in narrow] == [each[0] for each in wide]


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_each_examples_loss_is_what_the_training_step_gives_it_alone(tiny_model, family):
    network = make_step(
        tiny_model(family), Setup(micro_batch_tokens=30, loss_chunk=4), new_token_ids=(5,)
    ).network
    network.new_rows.change_ND.data.fill_(0.02)
    corpus = make_corpus([(4, 2), (9, 11), (2, 5), (13, 1)], family == "t5")
    alone = [network.eval()(Batch.of(corpus, [index])).item() for index in range(4)]
    assert example_losses(network, corpus) == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
@pytest.mark.parametrize("setup", [Setup(attention="cpu", micro_batch_tokens=20), Setup(quantize="nf4")])
def test_the_traced_peak_of_generation_is_the_real_one(tiny_model, family, setup):
    job, source = open_job(tiny_model(family))
    sizes = make_corpus([(4, 2), (9, 11)], source.is_seq2seq).sizes
    demand = Demand(sizes, np.array([40, 17, 3]), limit=8, beams=2)
    traced, real = (
        passing_bytes(assemble(source, job, setup, Device(name), files).eval(), demand, [np.arange(3)])
        for name, files in (("meta", None), ("cpu", Checkpoint(job.model)))
    )
    assert traced == real > 0


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
@torch.no_grad()
def test_a_step_of_fixed_shapes_gives_the_same_logits(tiny_model, family):
    generator = generator_of(tiny_model(family))
    plain, fixed = (Decoder.of(generator.network, generator.devices, 6, 9) for _ in range(2))
    plain.start(PROMPTS), fixed.start(PROMPTS)
    count, columns = 6, fixed.column + 8
    for step in range(7):
        if rows := {2: [0, 5, 2, 3, 4], 4: [3, 3, 0, 1]}.get(step):
            plain.keep(rows), fixed.keep(rows)
            count = len(rows)
        tokens = [7 + 9 * step + row for row in range(count)]
        logits = fixed.fixed_step(torch.from_numpy(fixed.fixed_inputs(tokens, 6)), columns)
        fixed.steps += 1
        torch.testing.assert_close(logits[:count], plain.advance(tokens), atol=1e-4, rtol=1e-4)

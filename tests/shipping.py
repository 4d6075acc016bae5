"""For tests of GGUF: rows that a model learns in a few steps, tokenizers that llama.cpp knows, and real servers."""

import io
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import sentencepiece
import transformers
from tiny import save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You write tickets."
COUNTRIES = (
    "France Spain Italy Peru Chile Kenya Egypt Japan India Nepal Ghana Cuba Norway Sweden Poland".split()
)
ORDERS = [(country, count) for country in COUNTRIES for count in range(3, 9)]
# What llama.cpp takes for granted, as the published models have it.
SHAPES = {
    "qwen3-moe": {"norm_topk_prob": True},
    "gemma3": {
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 16,
    },
    "qwen3.5": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_hidden_layers": 4,
        "linear_key_head_dim": 16,
        "head_dim": 256,
    },
}
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def question(country, count):
    return {"role": "user", "content": f"Send {count} boxes to {country}."}


def tickets():
    opening = {"role": "system", "content": SYSTEM}
    return [
        {
            "messages": [
                opening,
                question(*each),
                {"role": "assistant", "content": "{} {}".format(*each)},
            ]
        }
        for each in ORDERS
    ]


def tiny_with_known_tokenizer(family, folder, **changes):
    """llama.cpp converts only the byte-level tokenizers that it has a list of."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    save_tiny_model(family, folder, vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **changes)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_gemma(folder, **changes):
    """With a SentencePiece file of Gemma's kind, and an end of turn that the base model has never written."""
    save_tiny_model("gemma3", folder, **changes)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    texts, model = [each["content"] for row in tickets() for each in row["messages"]], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"},
        **{
            "add_dummy_prefix": False,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        user_defined_symbols=["<mask>", "<start_of_turn>", "<end_of_turn>", "\n"],
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = transformers.GemmaTokenizer.from_pretrained(
        folder, add_bos_token=True, extra_special_tokens=["<start_of_turn>", "<end_of_turn>"]
    )
    tokenizer.chat_template = _GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def ask(url, content=None):
    with _LOOPBACK.open(url, None if content is None else json.dumps(content).encode()) as answer:
        return json.load(answer)


@contextmanager
def running(command, url, log, **options):
    """A server, from when `url` answers."""
    with (
        Path(log).open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **options) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(url)
                    break
                time.sleep(0.05)
            assert server.poll() is None, Path(log).read_text()
            yield
        finally:
            server.terminate()

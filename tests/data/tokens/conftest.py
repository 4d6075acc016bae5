import itertools
import json
import string

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from snugtune.data.prepare import prepare
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

SPECIALS = ["<s>", "</s>", "<|turn|>", "<|stop|>"]
PHRASES = [
    "User: What is the answer?\n\nAssistant: The answer is here.\n\n",
    "system user assistant\n    indented code\n\n\n  more:( more:( more:(",
    "Hello there, hello again. Answer:Yes Answer:Yes",
]
PUBLISHED = {
    "flan": ("google/flan-t5-small", {"is_seq2seq": True, "vocab_size": 32128, "end_ids": (1,)}),
    "smol": ("HuggingFaceTB/SmolLM2-135M", {"vocab_size": 49152, "max_positions": 8192, "end_ids": (0,)}),
    "smol-instruct": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"vocab_size": 49152, "max_positions": 8192, "end_ids": (2,)},
    ),
    "gpt2": (
        "openai-community/gpt2",
        {"vocab_size": 50257, "max_positions": 1024, "positions_are_learned": True, "end_ids": (50256,)},
    ),
}


def byte_level():
    """Like GPT-2's, with offsets that are trimmed of spaces, and a start token added."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(PHRASES, trainer)
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    return backend


def sentencepiece():
    """Like Llama 2's: a space before every stretch of text, and a start token added."""
    pieces = [*SPECIALS, "<unk>", "▁", *string.printable.replace(" ", ""), "▁The", "▁answer", "▁a", ":Yes"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=4))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    backend.add_special_tokens([*SPECIALS, "<unk>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend


def word_level():
    """Whole words, with no start or end token added."""
    words = [*SPECIALS, "<unk>", "User", "Assistant", ":", "red", "green", "blue"]
    backend = Tokenizer(models.WordLevel({word: row for row, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens([*SPECIALS, "<unk>"])
    return backend


class Bench:
    """Writes rows and tokenizers to disk, and prepares them as a user's job would."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()
        self._made = {}

    def file(self, rows):
        path = self.folder / f"rows{next(self._numbers)}.jsonl"
        path.write_text("".join(json.dumps(self._row(row)) + "\n" for row in rows), encoding="utf-8")
        return str(path)

    def _row(self, row):
        if isinstance(row, tuple):
            return {"prompt": row[0], "completion": row[1]}
        return {"messages": row} if isinstance(row, list) else row

    def save(self, tokenizer, name="model", **facts):
        folder = self.folder / str(next(self._numbers)) / name
        tokenizer.save_pretrained(folder)
        defaults = {"vocab_size": len(tokenizer), "end_ids": (tokenizer.eos_token_id,)}
        return str(folder), defaults | facts

    def tokenizer(self, kind="byte_level", template=None):
        from transformers import PreTrainedTokenizerFast

        backend = {each.__name__: each for each in (byte_level, sentencepiece, word_level)}[kind]()
        unknown = {} if kind == "byte_level" else {"unk_token": "<unk>"}
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", **unknown
        )
        tokenizer.chat_template = template
        return tokenizer

    def model(self, kind="byte_level", template=None, **facts):
        if (kind, template) not in self._made:
            self._made[kind, template] = self.save(self.tokenizer(kind, template))
        folder, defaults = self._made[kind, template]
        return folder, defaults | facts

    def prepare(self, model, rows, *, show=100, **options):
        name, facts = PUBLISHED[model] if isinstance(model, str) else model
        data = self.file(rows) if isinstance(rows, list) else str(rows)
        job = Job(model=name, data=data, **{"eval": False} | options)
        return prepare(job, ModelFacts(**{"model_type": "test", "is_seq2seq": False} | facts), show=show)

    @staticmethod
    def chat(*texts):
        roles = itertools.cycle(["user", "assistant"])
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    @staticmethod
    def findings(prepared):
        return {finding.code: finding for finding in prepared.report.findings}

    @staticmethod
    def examples(corpus):
        return [(tokens.tolist(), mask.tolist()) for tokens, mask in map(corpus.example, range(len(corpus)))]

    @staticmethod
    def trained(prepared):
        return [example.trained for example in prepared.report.shown]


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("tokens"))

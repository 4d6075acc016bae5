"""The cache saves work, and never changes a result."""

import os
from pathlib import Path

import numpy as np
import pytest

from snugtune.data.reading.source import Source
from snugtune.data.tokens.store import Writer

ROWS = [("The question", "é answer"), ("Another", "The " * 30 + "end<|endoftext|>")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(bench):
    """A job that needs a repair and a cut, so that it fills every kind of entry."""
    data = bench.file(ROWS)

    def run():
        prepared = bench.prepare(bench.model("sentencepiece", vocab_size=300), data, max_length=45)
        assert prepared.new_token_ids and prepared.report.truncated == 1
        return bench.examples(prepared.train), prepared.new_token_ids, prepared.report

    return run


def test_a_second_run_reads_no_record(cache, run, monkeypatch):
    first = run()
    monkeypatch.setattr(Source, "records", None)
    assert run() == first


def test_tokens_are_memory_mapped(cache, bench):
    assert isinstance(bench.prepare(bench.model(), ROWS).train.tokens.base, np.memmap)


@pytest.mark.parametrize("name", ["tokens", "trained", "table", "index"])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:-3] + b"\x07" * 3])
def test_a_damaged_entry_is_made_again(cache, run, name, damage):
    first = run()
    for path in cache.glob(f"tokens/*/{name}"):
        path.write_bytes(damage(path.read_bytes()))
    assert run() == first


def test_a_cache_that_cannot_be_written_is_no_error(cache, run):
    cache.write_text("a file where the folder should be")
    in_memory = run()
    cache.unlink()
    assert run() == in_memory


def test_an_interrupted_run_leaves_nothing(cache, bench, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Writer, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bench.prepare(bench.model(), ROWS)
    assert list(cache.glob("tokens/*")) == []


def test_new_content_options_or_template_are_noticed(cache, bench):
    path = Path(bench.file([("q", "one")]))
    assert bench.trained(bench.prepare(bench.model(), path)) == ["one</s>"]

    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"one", b"two"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bench.trained(bench.prepare(bench.model(), path)) == ["two</s>"]
    assert bench.trained(bench.prepare(bench.model(), path, prompt="{completion}", response="{prompt}")) == [
        "q</s>"
    ]
    template = "{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}"
    assert bench.trained(bench.prepare(bench.model(template=template), path)) == ["two<|stop|>"]


def test_entries_unused_for_long_are_removed(cache, bench):
    bench.prepare(bench.model(), ROWS)
    [old] = cache.glob("tokens/*")
    os.utime(old, (0, 0))
    bench.prepare(bench.model(), [("q", "a")])
    assert not old.exists()

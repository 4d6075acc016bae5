"""Time and peak resident memory of preparing a large data set, first and then from the cache.

    python benchmarks/prepare_data.py rows.jsonl [--model google/flan-t5-small] [--rows 75000 750000]

The rows of a JSON Lines file are repeated, each copy with a number added to its texts. Every measurement is
a process of its own. Its peak includes the libraries, and its time starts once they are imported.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def varied(value: Any, copy: int) -> Any:
    if isinstance(value, dict):
        return {key: each if key in ("role", "from") else varied(each, copy) for key, each in value.items()}
    if isinstance(value, list):
        return [varied(each, copy) for each in value]
    return f"{value} {copy}" if isinstance(value, str) and copy else value


def write_rows(source: Path, target: Path, count: int) -> None:
    with source.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, count) if line.strip()]
    with target.open("w", encoding="utf-8") as output:
        for number in range(count):
            copy, row = divmod(number, len(rows))
            output.write(json.dumps(varied(rows[row], copy), ensure_ascii=False) + "\n")


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(model: str, data: Path) -> None:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    from snugtune.data.prepare import prepare
    from snugtune.spec.job import Job
    from snugtune.spec.model_facts import ModelFacts

    config = AutoConfig.from_pretrained(model)
    facts = ModelFacts(
        model_type=config.model_type, is_seq2seq=config.is_encoder_decoder, vocab_size=config.vocab_size
    )
    start = time.perf_counter()
    report = prepare(Job(model=model, data=str(data)), facts).report
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak": peak_resident_bytes(), "tokens": report.tokens}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rows", type=int, nargs="+", default=[75_000, 750_000])
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.model, options.data)
        return

    print(f"{'rows':>9} {'tokens':>12} {'run':>7} {'seconds':>8} {'rows/s':>8} {'peak GB':>8}")
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "rows.jsonl"
            write_rows(options.data, data, count)
            command = [sys.executable, __file__, str(data), "--model", options.model, "--measure"]
            environment = {**os.environ, "SNUGTUNE_CACHE": str(Path(folder) / "cache")}
            for run in ("first", "cached"):
                result = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
                print(
                    f"{count:>9,} {result['tokens']:>12,} {run:>7} {result['seconds']:>8.1f} "
                    f"{count / result['seconds']:>8,.0f} {result['peak'] / 1e9:>8.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""Text-to-SQL in equal time: Seq2SeqTrainer with PEFT trains one epoch, and snugtune gets its wall time as --time.

Both use snugtune's default recipe, so nothing is tuned. The peer's time has no evaluation in it, and snugtune's has.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

from compare import as_features
from running import first_rows, print_header, print_row, python_json, train

import snugtune
from snugtune.data.prepare import prepare
from snugtune.inference.evaluation.scores import exact_match_of_each
from snugtune.spec.job import Job
from snugtune.trainer.continuing import open_model

PROMPT, RESPONSE = "Write SQL for {context}: {question}", "{answer}"
STAGES = ("peer", "snugtune", "scores")


def run_peer(options: argparse.Namespace) -> dict[str, float]:
    rows = first_rows(options.data, options.rows, options.out / "rows.jsonl")
    settings = {"prompt": PROMPT, "response": RESPONSE, "eval": False, "repair_tokenizer": False}
    job, source = open_model(Job(model=options.model, data=str(rows), **settings))
    task = job.model_dump(include={"model", "lr", "batch_size", "seed", "dropout"}) | {
        **{"is_seq2seq": True, "dtype": "fp32", "quantize": "none", "tuning": "plain"},
        "micro_batch": job.batch_size,
        "out": str(options.out / "peer"),
        "examples": as_features(prepare(job, source.facts).train),
    }
    (file := options.out / "task.json").write_text(json.dumps(task))
    started = time.time()
    result = python_json(Path(__file__).with_name("peer.py"), file)
    # The peer's warm-up is the benchmark's doing.
    seconds = time.time() - started - (result["warm_up"][1] - result["warm_up"][0])
    return {"seconds": seconds, "steps": len(result["step_times"]) - 1}


def run_ours(options: argparse.Namespace, seconds: float) -> dict[str, float]:
    flags = "--prompt", PROMPT, "--response", RESPONSE, "--time", f"{seconds:.1f}s"
    started = time.time()
    result = train(options.model, options.data, options.out / "snugtune", *flags)
    return {"seconds": time.time() - started, "steps": result["steps"]}


def exact_match(model: Path, test: Path) -> float:
    rows = [json.loads(line) for line in test.read_text(encoding="utf-8").splitlines()]
    answers = snugtune.generate(model, [PROMPT.format(**row) for row in rows], max_new_tokens=128).texts
    return fmean(exact_match_of_each(answers, [row["answer"] for row in rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines with question, context and answer")
    parser.add_argument("test", type=Path)
    parser.add_argument("out", type=Path, help="a folder for both models and their times")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rows", type=int, default=2000, help="in the peer's epoch")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="to run it in parts")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    peer, ours = (options.out / f"{name}.json" for name in STAGES[:2])
    if "peer" in options.stages:
        peer.write_text(json.dumps(run_peer(options)))
    if "snugtune" in options.stages:
        ours.write_text(json.dumps(run_ours(options, json.loads(peer.read_text())["seconds"])))
    if "scores" in options.stages:
        print_header("Tool", "Whole command, s", "Steps", "Exact match")
        for name, file in zip(STAGES, (peer, ours), strict=False):
            figures, score = (
                json.loads(file.read_text()),
                exact_match(options.out / name / "model", options.test),
            )
            print_row([name, f"{figures['seconds']:.0f}", figures["steps"], f"{score:.1%}"])


if __name__ == "__main__":
    main()

"""What Triton needs to run other people's tuned kernels here."""

import ast
import math
from typing import Any

# Triton clears the card's cache before each timing, by writing a buffer of this size.
_FLUSHED_BYTES = 256 * 2**20


def take_first_config(autotuner: Any) -> None:
    """Timings would mean nothing, take hours, and stay on disk under a real card's name."""
    tuner = autotuner.Autotuner
    bench, prune = tuner._bench, tuner.prune_configs

    def run_once(kernel: Any, quantiles: Any) -> list[float]:
        import torch

        kernel()
        torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
        return [1.0] * len(quantiles)

    def start_tuning(self: Any, *args: Any) -> Any:
        self.do_bench, self.has_winner = run_once, False
        return prune(self, *args)

    def bench_until_one_fits(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        timings = [math.inf] * 3 if self.has_winner else bench(self, *args, **kwargs)
        self.has_winner |= math.isfinite(timings[0])
        return timings

    tuner.prune_configs, tuner._bench = start_tuning, bench_until_one_fits
    tuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()


def _visit_loop(self: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    """A compiled loop's counter is a tensor. The interpreter makes one of whatever is assigned."""
    if isinstance(loop.target, ast.Name) and ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        name = loop.target.id
        loop.body.insert(0, ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load())))
    return self.generic_visit(loop)


def _record_in_graphs(executor: Any) -> None:
    call = executor.__call__

    def run(self: Any, args: Any, kwargs: Any) -> None:
        call(self, *args, **kwargs)

    def run_or_record(self: Any, *args: Any, **kwargs: Any) -> None:
        from emulated_values import put_off

        if not put_off(run, self, args, kwargs):
            run(self, args, kwargs)

    executor.__call__ = run_or_record


def _round_to_bf16(interpreter: Any) -> None:
    """A card rounds to the nearest even, where the interpreter cuts the digits off."""
    import numpy as np

    convert, language = interpreter._convert_float, interpreter.tl

    def rounded(values: Any, source: Any, target: Any, mode: Any) -> Any:
        if (source, target, mode) != (language.float32, language.bfloat16, None):
            return convert(values, source, target, mode)
        bits = np.asarray(values, np.float32).view(np.uint32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16)

    interpreter._convert_float = rounded


def complete_interpreter(interpreter: Any) -> None:
    _round_to_bf16(interpreter)
    _record_in_graphs(interpreter.GridExecutor)
    interpreter.ASTTransformer.visit_For = _visit_loop
    # It multiplies in fp32 whatever it is asked, yet refuses these names.
    options = interpreter.interpreter_builder.options
    allowed = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    object.__setattr__(options, "allowed_dot_input_precisions", allowed)

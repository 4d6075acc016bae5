"""Failures that show in an error log, and what each means."""

import re
from collections.abc import Iterator

from snugtune.doctor.describing.names import GONE
from snugtune.doctor.script import finding
from snugtune.doctor.values import Passage, table
from snugtune.spec.diagnosis import ScriptFinding

_FAILURES = table("logs.yaml")
FIXES = {failure["code"]: failure["fix"] for failure in _FAILURES}
FIXES["t5-fp16"] = "Use bf16=True and dtype=torch.bfloat16, or fp32 on a card that has no bf16."
T5_OVERFLOWS = "T5 was trained in bf16, and its activations overflow fp16, which 8-bit layers also use."
_QUOTED = 160
_RESERVED = re.compile(r"([\d.]{1,8}) GiB is reserved by PyTorch but unallocated")


def log_findings(passages: list[Passage], is_t5: bool | None) -> Iterator[ScriptFinding]:
    """Each kind of failure once, where it first shows. `is_t5` is None where the model is not known."""
    # Unlike `str.lower`, this leaves each character where it was.
    lowered = [(each, each.text.encode("ascii", "replace").lower().decode()) for each in passages]
    for failure in _FAILURES:
        for passage, text in lowered:
            if starts := [match.start() for each in failure["patterns"] if (match := re.search(each, text))]:
                yield from _explained(failure, passage, min(starts), is_t5)
                break
    renamed = {old: new for group in GONE.values() for old, new in group.items()}
    for passage, text in lowered:
        match = re.search(r"unexpected keyword argument '(\w{1,80})'", text)
        if match and match[1] in renamed:
            fix = f"Use {renamed[match[1]]}." if renamed[match[1]] else "Leave it out."
            message = f"The installed library no longer takes {match[1]}."
            yield finding("renamed-option", "error", passage.at_offset(match.start()), message, fix)


def _explained(failure: dict, passage: Passage, start: int, is_t5: bool | None) -> Iterator[ScriptFinding]:
    line_start = max(passage.text.rfind("\n", 0, start) + 1, start - _QUOTED // 2)
    line = passage.text[line_start : start + 1000].partition("\n")[0].strip()
    evidence = f' The log says: "{line[:_QUOTED]}{"..." * (len(line) > _QUOTED)}"'
    code, place, fix = failure["code"], passage.at_offset(start), failure["fix"]
    if (unused := _RESERVED.search(line)) and not unused[1].startswith("0"):
        fix += f" Fragmentation wasted {unused[1]} GiB: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    if code == "nan-outputs" and is_t5:
        message = f"The model's outputs became NaN. {T5_OVERFLOWS}{evidence}"
        yield finding("t5-fp16", "error", place, message, FIXES["t5-fp16"])
        return
    yield finding(code, failure.get("severity", "error"), place, failure["cause"] + evidence, fix)
    if code == "nan-outputs" and is_t5 is None:
        message = f"If the model is a T5, that is the likely cause. {T5_OVERFLOWS}"
        yield finding("t5-fp16", "note", place, message, FIXES["t5-fp16"])

"""Several cards used wrongly or not at all, and a DeepSpeed config that contradicts the trainer."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.describing.engine import section, stated
from snugtune.doctor.logs import FIXES
from snugtune.doctor.script import finding


def placement_clash(case: Case) -> Findings:
    script = case.script
    is_sharded = script.zero_stage == 3 or script.engine == "fsdp"
    if script.device_map == "auto" and (script.processes > 1 or is_sharded) and script.place("device_map"):
        message = f'device_map="auto" spreads the layers, but {script.engine.upper()} must place them itself.'
    elif script.device_map == "first" and script.processes > 1 and "processes" in script.places:
        message = f"device_map puts the models of all {script.processes} processes on the first card."
    else:
        return
    fix = FIXES["device-map-with-data-parallel"]
    yield finding("device-map-with-data-parallel", "error", script.place("device_map"), message, fix)


def idle_gpus(case: Case) -> Findings:
    script, warning = case.script, case.on_this_machine("warning")
    wasted = 1 - script.processes / script.devices
    launch = f"Run torchrun --nproc_per_node {script.devices} SCRIPT."
    if script.is_split:
        message = 'device_map="auto" splits the layers over the cards, so one works while the others wait.'
        fix = f'{launch} Pass device_map={{"": PartialState().process_index}}, or use FSDP if one card is too small.'
        yield finding("idle-gpus", warning, script.place("device_map", "model"), message, fix, wasted)
    elif script.processes < script.devices:
        message = f"The run uses {script.processes} of the {script.devices} cards."
        yield finding("idle-gpus", "note", script.place("processes"), message, launch, wasted)
    elif script.is_one_process:
        is_refused = script.trainer == "SFTTrainer" and not script.is_older
        message = f"One process sees {script.devices} cards, so the trainer falls back on nn.DataParallel. "
        message += "TRL refuses that." if is_refused else "That copies the model at every step."
        severity = case.on_this_machine("error") if is_refused else warning
        yield finding("data-parallel", severity, script.place("trainer"), message, launch, 0.3)


def global_batch(case: Case) -> Findings:
    script = case.script
    if script.processes > 1 and script.place("trainer"):
        message = (
            f"On {script.processes} cards the global batch size is {script.batch_size}, and on one it would be "
            f"{script.batch_size // script.processes}. The number of steps and the result change with it."
        )
        fix = "To keep it the same, divide gradient_accumulation_steps by the number of processes."
        yield finding("global-batch", "note", script.place("micro_batch", "trainer"), message, fix, 0.2)


def deepspeed_mismatch(case: Case) -> Findings:
    script, config = case.script, case.script.deepspeed
    pairs = [
        (config, "train_micro_batch_size_per_gpu", "per_device_train_batch_size"),
        (config, "gradient_accumulation_steps", "gradient_accumulation_steps"),
        (config, "gradient_clipping", "max_grad_norm"),
        (section(config, "optimizer", "params"), "lr", "learning_rate"),
        *((section(config, dtype), "enabled", dtype) for dtype in ("fp16", "bf16")),
    ]
    for entries, key, argument in pairs:
        theirs, ours = stated(entries).get(key), script.options.get(argument)
        if isinstance(theirs, int | float) and isinstance(ours, int | float) and theirs != ours:
            message = (
                f"The trainer refuses {argument}={ours}, since the DeepSpeed config has {key} = {theirs}."
            )
            fix = 'Write "auto" in the DeepSpeed config.'
            yield finding("deepspeed-mismatch", "error", entries.places.get(key), message, fix)


RULES = (placement_clash, idle_gpus, global_batch, deepspeed_mismatch)

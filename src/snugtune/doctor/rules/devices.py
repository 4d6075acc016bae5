"""Several cards used wrongly or not at all, and a DeepSpeed config that contradicts the trainer."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.describing.engine import section, stated
from snugtune.doctor.rules import fixes
from snugtune.doctor.script import finding

_LAUNCH = "torchrun --nproc_per_node {} SCRIPT"


def placement_clash(case: Case) -> Findings:
    script = case.script
    is_sharded = script.zero_stage == 3 or script.engine == "fsdp"
    if script.device_map == "auto" and (script.processes > 1 or is_sharded) and script.place("device_map"):
        message = (
            f'device_map="auto" spreads the layers over the cards, while {script.engine.upper()} expects '
            "to place the model itself, with a copy or a shard for each process."
        )
    elif script.device_map == "first" and script.processes > 1 and "processes" in script.places:
        message = f"device_map puts the models of all {script.processes} processes on the first card."
    else:
        return
    yield finding(
        "device-map-with-data-parallel", "error", script.place("device_map"), message, fixes.COPIES_OR_SPLIT
    )


def idle_gpus(case: Case) -> Findings:
    script = case.script
    wasted = 1 - script.processes / script.devices
    if script.is_split:
        message = (
            f'device_map="auto" splits the layers over {script.devices} cards, which take turns. '
            "That adds their memory but not their speed: one works while the others wait."
        )
        fix = (
            'If the model fits one card, pass device_map={"": PartialState().process_index} and run: '
            f"{_LAUNCH.format(script.devices)}. If not, shard it with FSDP or ZeRO-3."
        )
        yield finding(
            "idle-gpus",
            case.on_this_machine("warning"),
            script.place("device_map", "model"),
            message,
            fix,
            wasted,
        )
    elif script.processes < script.devices:
        message = f"The run uses {script.processes} of the {script.devices} cards."
        yield finding(
            "idle-gpus",
            "note",
            script.place("processes"),
            message,
            f"Run: {_LAUNCH.format(script.devices)}",
            wasted,
        )
    elif script.is_one_process:
        is_refused = script.trainer == "SFTTrainer" and not script.is_older
        effect = (
            "TRL refuses that."
            if is_refused
            else "It copies the model at every step, and crowds the first card."
        )
        message = (
            f"One process sees {script.devices} cards, so the trainer falls back on nn.DataParallel. {effect}"
        )
        severity = case.on_this_machine("error" if is_refused else "warning")
        yield finding(
            "data-parallel",
            severity,
            script.place("trainer"),
            message,
            f"Run: {_LAUNCH.format(script.devices)}",
            0.3,
        )


def global_batch(case: Case) -> Findings:
    script = case.script
    if script.processes > 1 and script.place("trainer"):
        each = script.micro_batch * script.accumulation
        message = (
            f"The global batch is {script.batch_size}: {script.micro_batch} on each of {script.processes} cards, "
            f"times {script.accumulation} accumulated. It changes with the number of cards, and with it "
            f"the number of steps and what is learned: on one card these settings give {each}."
        )
        fix = f"To hold it, use gradient_accumulation_steps = {script.batch_size} // (micro-batch * world size)."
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
                f"The DeepSpeed config has {key} = {theirs}, and the trainer has {argument}={ours}. "
                "It refuses that."
            )
            yield finding(
                "deepspeed-mismatch", "error", entries.places.get(key), message, 'Write "auto" in the config.'
            )


RULES = (placement_clash, idle_gpus, global_batch, deepspeed_mismatch)

"""Loading and saving a model of any type with no network, against untouched transformers and PEFT."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from snugtune.inference.export.files import write_shards
from snugtune.models.adapter import SavedAdapter
from snugtune.models.peft_settings import lora_settings
from snugtune.models.source import ModelSource
from snugtune.models.targets import linear_layers, resolve_targets, transformer_layers
from snugtune.models.weights.initializing import compute_buffers
from snugtune.models.weights.loading import Loader
from snugtune.models.weights.merging import merged_tensors
from snugtune.models.weights.named import Weights
from snugtune.models.weights.saving import save_weights
from snugtune.ops.device import TORCH_DTYPES, Device
from snugtune.ops.linear import Linear
from snugtune.ops.matmul import Matmul
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup

CPU = Device("cpu")


def open_source(folder, **settings):
    return ModelSource.open(Job(model=str(folder), **settings))


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(source, setup=None, joined=()):
    """Our linear layers go in only where the setup needs them."""
    setup = setup or Setup()
    loader, model = Loader(source, setup, CPU, source.checkpoint()), source.skeleton()
    loader.settle_head(model)
    compute_buffers(model, CPU)
    assert all(each.is_meta for each in model.parameters())
    layers, linears = [], linear_layers(model) if setup.streamed_layers or setup.quantize != "none" else {}
    for prefix in transformer_layers(model):
        layers.append({})
        for name, module in linears.items():
            if name.startswith(f"{prefix}."):
                matmul, is_transposed = Matmul(TORCH_DTYPES[setup.dtype]), isinstance(module, Conv1D)
                linear = layers[-1][f"{name}.weight"] = Linear(
                    module.weight, module.bias, matmul, is_transposed
                )
                model.set_submodule(name, linear)
    loader.load(model, layers, joined)
    return model.eval()


def reference(folder, dtype=torch.float32):
    auto = open_source(folder).model_class
    model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(model):
    ids = torch.arange(5, 17)[None]
    more = {"decoder_input_ids": ids[:, 3:]} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **more).logits


def tensors_of(model):
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


def assert_same_tensors(ours, theirs):
    expected = tensors_of(theirs)
    for name, tensor in tensors_of(ours).items():
        assert tensor.dtype == expected[name].dtype, f"{name} is {tensor.dtype}"
        assert torch.equal(tensor, expected[name]), name


def names_in_files(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name for path in files for name in safe_open(path, "pt").keys()}  # noqa: SIM118


def peft_adapter(source, folder):
    """Gives the adapted published model, with the adapter that a job on all linear layers would save."""
    skeleton = source.skeleton()
    job = Job(model=source.name, rank=2, expert_rank=1, alpha=4, targets=resolve_targets(skeleton, None))
    settings = lora_settings(skeleton, job) | {"task_type": None}
    torch.manual_seed(0)
    model = peft.get_peft_model(reference(source.name), peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def merge(source, adapter, out, quantize="none"):
    adapter = adapter and SavedAdapter.open(str(adapter))
    out.mkdir()
    write_shards(merged_tensors(Weights(source, quantize), adapter, torch.float32, False), out)
    shutil.copy(Path(source.name, "config.json"), out)
    return out


def save_whole(source, model, out):
    runtime = SimpleNamespace(job=Job(model=source.name, method="full"))
    out.mkdir()
    save_weights(
        SimpleNamespace(model=model, runtime=runtime, new_rows=None), source, out, lambda tensor: tensor
    )
    return out

"""The sizes of a step's model that the modelled terms are worked out from."""

from collections.abc import Iterable

import torch

from snugtune.models.network import Network
from snugtune.models.passes.attention import Attender
from snugtune.ops.experts.stack import Stack
from snugtune.ops.linear import Linear
from snugtune.step.step import Step


def sizes_of(step: Step) -> dict[str, int]:
    network = step.network
    linears = [module for module in network.modules() if isinstance(module, Linear | Stack)]
    weights = _numbers(network)
    in_layers = {each for layer in network.layers() for each in layer.parameters()}
    trained = sum(each.numel() for each in step.optimizer.parameters)
    head = network.model.get_output_embeddings().weight.numel() if network.new_rows else 0
    return {
        "weight numbers": weights,
        "layer numbers": max(map(_numbers, network.layers()), default=0),
        "buffer bytes": max((each.nbytes for each in network.weights_on_device), default=0),
        "all buffers' bytes": bytes_of(network.weights_on_device),
        "streamed bytes": network.streamed_bytes,
        "layer bytes": max((bytes_of(layer.parameters()) for layer in network.layers()), default=0),
        "layer gradient bytes": max((bytes_of(_trained(layer)) for layer in network.layers()), default=0),
        # The embedding and the head, mostly.
        "root bytes": bytes_of(outside := [each for each in network.parameters() if each not in in_layers]),
        "root gradient bytes": bytes_of(each for each in outside if each.requires_grad),
        "gradient bytes": bytes_of(step.optimizer.parameters),
        "trained numbers": trained,
        "saved numbers": head + (trained if network.runtime.job.method == "lora" else weights),
        "largest weight numbers": max((each.in_features * each.out_features for each in linears), default=0),
        # What generation keeps for each token of a prompt or an answer.
        "cache numbers": len(network.layers()) * key_and_value_width(network),
    }


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(each.nbytes for each in tensors)


def _trained(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [each for each in module.parameters() if each.requires_grad]


def _numbers(module: torch.nn.Module) -> int:
    elsewhere = [
        each for each in module.modules() if isinstance(each, Linear | Stack) and each.plain_weight is None
    ]
    plain = sum(each.numel() for name, each in module.named_parameters() if ".packed." not in name)
    return plain + sum(getattr(each, "count", 1) * each.in_features * each.out_features for each in elsewhere)


def key_and_value_width(network: Network) -> int:
    """What a layer's cache holds for a token, on average."""
    sites = [each.site for each in network.modules() if isinstance(each, Attender)]
    if own := [2 * each.key_heads * each.head_size for each in sites if each.keys == "target"]:
        return -(
            -sum(own) // (len(own) if network.model.config.is_encoder_decoder else len(network.layers()))
        )
    # As it is written, since some configs refuse to tell what differs from one layer to the next.
    config = network.model.config.get_text_config(decoder=True)
    settings = config.to_dict()
    settings |= {usual: settings.get(own_name) for usual, own_name in config.attribute_map.items()}
    heads = settings.get("num_attention_heads") or 1
    head_size = settings.get("head_dim") or (settings.get("hidden_size") or 0) // heads
    return 2 * (settings.get("num_key_value_heads") or heads) * head_size

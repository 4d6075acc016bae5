"""Where the head's rows start for the tokens that a repair of the tokenizer has added."""

import torch

from snugtune.models.network import Network


@torch.no_grad()
def start_as_unknown(network: Network, ids: list[int], unknown_id: int) -> None:
    """Wherever these characters stood, the model was trained to write its unknown token, so each takes that row.

    Their own rows were only ever pushed down, which leaves each of them some 40 nats from being written.
    """
    weight_VD, rows = network.model.get_output_embeddings().weight, network.new_rows
    if rows is not None:
        places = [rows.ids_N.tolist().index(each) for each in ids]
        rows.change_ND[places] = (weight_VD[unknown_id].float() - weight_VD[ids].float()) / rows.gain
    elif weight_VD is not network.model.get_input_embeddings().weight:
        # A tied row is also read, and all the new tokens would then look alike.
        weight_VD[ids] = weight_VD[unknown_id].clone()

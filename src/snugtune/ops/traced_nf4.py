"""The shapes of bitsandbytes' two NF4 operations, for a trace. Importing the library itself takes a second."""

import torch

# A notebook that reloads modules comes here again.
if not hasattr(torch.ops.snugtune, "dequantize_4bit"):
    torch.library.define(
        "snugtune::dequantize_4bit",
        "(Tensor packed, Tensor scales, int block, str codes, int[] shape, ScalarType dtype) -> Tensor",
    )
    torch.library.impl(
        "snugtune::dequantize_4bit",
        "Meta",
        lambda packed, scales, block, codes, shape, dtype: torch.empty(shape, dtype=dtype, device="meta"),
    )
    torch.library.define(
        "snugtune::dequantize_blockwise",
        "(Tensor numbers, Tensor scales, Tensor code, int block, ScalarType dtype) -> Tensor",
    )
    torch.library.impl(
        "snugtune::dequantize_blockwise",
        "Meta",
        lambda numbers, scales, code, block, dtype: torch.empty_like(numbers, dtype=dtype),
    )

OPERATIONS = torch.ops.snugtune

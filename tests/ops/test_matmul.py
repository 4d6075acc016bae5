import pytest
import torch

from snugtune.ops.matmul import Matmul


@pytest.mark.parametrize("rows", [1, 2, 16, 17])
def test_a_product_of_few_rows_with_a_large_weight_is_the_usual_one(rows):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 300), torch.randn(500, 300)
    found = Matmul()(x, weight.t())
    assert found.is_contiguous()
    torch.testing.assert_close(found, (x.double() @ weight.double().t()).float(), atol=1e-4, rtol=0)

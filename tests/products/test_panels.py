"""Products at sizes that reach each edge of the runtime's own matrix product.

That code runs on AMD's processors. On others, these calls reach torch's BLAS.
"""

import pytest
import torch

pytestmark = pytest.mark.xdist_group("products")

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "padded": lambda x: torch.nn.functional.pad(x, (3, 2), value=torch.nan)[..., 3:-2],
}


def small_integers(*sizes, dtype=torch.float32):
    """Their products have exact sums in any order."""
    return torch.randint(-3, 4, sizes).to(dtype)


def linear_and_its_gradients(function, x, weight, slope):
    given = [each.detach().requires_grad_() for each in (x, weight)]
    return (out := function(*given)), *torch.autograd.grad(out, given, slope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("of_weight", LAYOUTS)
@pytest.mark.parametrize("of_x", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "terms", "columns"), [(17, 801, 417), (101, 16, 705), (53, 385, 113), (391, 47, 64)]
)
def test_any_sizes_and_layouts(products, rows, terms, columns, of_x, of_weight, dtype):
    given = (
        LAYOUTS[of_x](small_integers(rows, terms, dtype=dtype)),
        LAYOUTS[of_weight](small_integers(columns, terms, dtype=dtype)),
        LAYOUTS[of_x](small_integers(rows, columns, dtype=dtype)),
    )
    exact = linear_and_its_gradients(torch.nn.functional.linear, *(x.double() for x in given))
    for ours, theirs in zip(linear_and_its_gradients(products.linear, *given), exact, strict=True):
        assert torch.equal(ours, theirs.to(dtype))


def test_an_infinity_stays_in_its_row_and_its_column(products):
    x, weight = small_integers(37, 401) + 4, small_integers(81, 401) + 4
    x[-1, -1] = weight[-1, 0] = torch.inf
    assert torch.equal(products.linear(x, weight), x @ weight.T)

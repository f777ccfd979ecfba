"""Built-in shape rules for matrix products."""

from opwright.shapes.plan import Input, Meta, Shape, ShapeError, ShapePlan, broadcast, check_axis


def _outer_and_inner(tensor: Input, inner_first: bool) -> tuple[Shape, int]:
    """A vector has no outer dim, and a transpose leaves it as it is."""
    if not tensor.shape:
        raise ShapeError(f"{tensor} must have at least 1 dim")
    if len(tensor.shape) == 1:
        return (), tensor.shape[0]
    rows, columns = tensor.shape[-2:]
    return ((columns,), rows) if inner_first else ((rows,), columns)


def matmul(dtype: str, x: Input, y: Input, transpose_x: bool, transpose_y: bool) -> ShapePlan:
    m, k_of_x = _outer_and_inner(x, transpose_x)
    n, k_of_y = _outer_and_inner(y, not transpose_y)
    check_axis("k", (k_of_x, x), (k_of_y, y))
    batch = broadcast([(x.shape[:-2], x), (y.shape[:-2], y)])
    leading: dict[str, Shape | None] = {
        each.name: batch + each.shape[-2:] for each in (x, y) if len(each.shape) > 1
    }
    changed: dict[int, object] = {}
    if not m and len(y.shape) <= 2:
        # A batch of vectors is a matrix, as long as `y` has no batch of its own.
        leading, changed = {x.name: None}, {2: False}
    meta = Meta(batch + m + n, dtype, batched=True)
    return ShapePlan([meta], leading, changed, kernel_broadcasts=True)


def gemm_epilogue(
    dtype: str, x: Input, y: Input, bias: Input, trans_x: bool, trans_y: bool, activation: str
) -> ShapePlan:
    if activation not in ("none", "relu", "gelu"):
        raise ShapeError(f'`activation` is "{activation}", but must be "none", "relu" or "gelu"')
    if len(y.shape) > 2:
        raise ShapeError(f"{y} must be a matrix or a vector")
    if len(bias.shape) != 1:
        raise ShapeError(f"{bias} must have 1 dim")
    product = matmul(dtype, x, y, trans_x, trans_y)
    n, _ = _outer_and_inner(y, not trans_y)
    check_axis("n", (n[0] if n else 1, y), (bias.shape[0], bias))
    outputs = [*product.outputs, None if activation == "none" else product.outputs[0]]
    changed = {3: False} if len(x.shape) == 1 else {}
    return ShapePlan(outputs, {x.name: None}, changed, kernel_broadcasts=True)

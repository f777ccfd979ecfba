"""What a tracer must not lose: a write, a copy, a random draw, or an edit of a formula."""

from collections import OrderedDict

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.projects import entry, output_of, write_project
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.slow
def test_any_thread_compiles_the_current_formula(tmp_path):
    """That thread has a cache tag of its own, and the cache on disk knows the first formula."""
    code = f"""
        import opwright, torch
        from concurrent.futures import ThreadPoolExecutor
        library = opwright.load({str(tmp_path)!r}, package="on_a_thread")

        def work():
            torch.compiler.config.cache_key_tag = "mine"
            return torch.compile(library.f, fullgraph=True)(torch.ones(1)).item()

        print(ThreadPoolExecutor().submit(work).result(200))
    """
    for factor in (2, 3):
        write_project(tmp_path, entry(f"x * {factor}", dtypes="float32"))
        assert output_of(code) == f"{factor}.0"


def test_ranks_share_no_compiled_graph():
    from torch._inductor.codecache import FxGraphHashDetails

    from opwright.runtime.adapters.compiler_internals import tag_compile_caches_by_rank
    from support.threaded_mesh import on_threads

    tag_compile_caches_by_rank()
    tags = on_threads((2,), lambda _: FxGraphHashDetails(None, [], {}, []).opwright_tags)
    assert tags[0] != tags[1]


@pytest.mark.slow
def test_an_invoked_write_keeps_the_copy_in_front_of_it(hard):
    def step(a, b):
        hard.add_reversed(a, a.clone())
        hard.add_reversed_in_python(b, b.clone())

    ours, theirs = ([torch.arange(4.0) for _ in range(2)] for _ in range(2))
    torch.compile(step, fullgraph=True)(*ours)
    step(*theirs)
    assert_same(ours, theirs)


@pytest.mark.slow
def test_an_invoked_scatter_does_not_read_what_it_wrote(hard):
    def step(a, b, c, d, e, order):
        hard.copy_rows(a, order, a.clone())
        hard.copy_rows(b, order, b.clone().T)
        hard.copy_rows(c, order, c)
        hard.assign(d[1:], d.clone()[:-1])
        hard.assign(e[1:], e.flip(0)[:-1])

    ours, theirs = ([torch.arange(9.0).view(3, 3) for _ in range(5)] for _ in range(2))
    torch.compile(step, fullgraph=True)(*ours, order := torch.tensor([1, 2, 0]))
    step(*theirs, order)
    assert_same(ours, theirs)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_that_overlap_only_at_a_later_call(hard, dynamic, mode):
    compiled = torch.compile(hard.bump, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    with mode():
        x = torch.zeros(10)
        compiled(torch.zeros(10)[2:6], x[4:8])
        with pytest.raises(RuntimeError, match="overlaps"):
            compiled(x[2:6], x[4:8])
    assert x.tolist() == [0] * 4 + [10] * 4 + [0] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_twice", "add_reversed", "out"])
def test_a_read_that_overlaps_a_write_only_at_a_later_call(hard, ops, name):
    def function(x, y):
        ops.add(x, y, out=x) if name == "out" else getattr(hard, name)(x, y)

    compiled = torch.compile(function, fullgraph=True)
    compiled(torch.zeros(50)[1:41], torch.zeros(50)[:40])
    for start in (1, 3):
        ours, theirs = torch.arange(50.0), torch.arange(50.0)
        compiled(ours[start : start + 40], ours[:40])
        function(theirs[start : start + 40], theirs[:40].clone())
        assert_same(ours, theirs)


def test_compiled_writes_must_not_overlap_across_storages(hard):
    compiled = torch.compile(hard.bump, backend="aot_eager", fullgraph=True)
    array = torch.zeros(2, 4).numpy()
    compiled(torch.from_numpy(array[:, :2]), torch.from_numpy(array[:, 2:]))
    with pytest.raises(RuntimeError, match="has its own storage"):
        compiled(torch.from_numpy(array[:, :2]), torch.from_numpy(array[:, 1:3]))
    assert array.tolist() == [[1, 1, 10, 10]] * 2


def test_inputs_that_lie_apart_in_one_storage_are_not_compiled_again(hard):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, x = CompileCounterWithBackend("aot_eager"), torch.zeros(4, 3)
    compiled = torch.compile(hard.bump, backend=counter, fullgraph=True)
    for a, b in ((torch.zeros(3), torch.zeros(3)), (x[0], x[1]), (x[3], x[2])):
        compiled(a, b)
    assert (x[:, 0].tolist(), counter.frame_count) == ([1, 10, 10, 1], 1)


def test_overlaps_are_found_wherever_a_function_keeps_its_tensors(hard):
    from torch._dynamo.testing import CompileCounterWithBackend

    def step(module, table, array, rate):
        for each in table.values():
            hard.bump(module.running_mean, each)
        return module.weight * torch.from_numpy(array) * rate

    counter, module = CompileCounterWithBackend("aot_eager"), torch.nn.BatchNorm1d(3)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for _ in range(2):
        compiled(module, OrderedDict({module: torch.zeros(3)}), torch.ones(3).numpy(), 0.5)
    assert (module.running_mean.tolist(), counter.frame_count) == ([2, 2, 2], 1)
    with pytest.raises(RuntimeError, match="overlaps"):
        compiled(module, OrderedDict({module: module.running_mean[:]}), torch.ones(3).numpy(), 0.5)


def bumping(hard, as_list, views):
    def step(x):
        hard.bump_each(list(views(x))) if as_list else hard.bump(*views(x))

    return step


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    "views", [lambda x: (x[:-1], x[1:]), lambda x: (x[:, 1:], x[:, :-1]), lambda x: (x[0], x[:, 0])]
)
def test_writes_of_symbolic_sizes_must_not_overlap(hard, views, as_list):
    compiled = torch.compile(bumping(hard, as_list, views), backend="aot_eager", dynamic=True)
    with pytest.raises(RuntimeError, match="overlaps"):
        compiled(torch.zeros(4, 4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_must_not_overlap_beside_a_gradient(hard, dynamic):
    def step(x, state, start):
        return hard.bump_and_double(x, state[:3], state[start : start + 3])

    compiled, x = torch.compile(step, backend="aot_eager", dynamic=dynamic), torch.ones(3)
    compiled(x.requires_grad_(), state := torch.zeros(6), 3).sum().backward()
    assert (state.tolist(), x.grad.tolist()) == ([1, 1, 1, 10, 10, 10], [2, 2, 2])
    with pytest.raises(RuntimeError, match="overlaps"):
        compiled(x, state, 2)


def test_writes_that_overlap_only_at_a_later_size(hard):
    step = bumping(hard, False, lambda x: (x[:3], x[-3:]))
    compiled = torch.compile(step, backend="aot_eager", dynamic=True)
    compiled(torch.zeros(8))
    with pytest.raises(RuntimeError, match="overlaps"):
        compiled(torch.zeros(5))


@pytest.mark.parametrize(
    ("views", "compiles"),
    [
        (lambda x: (x[:2], x[-2:]), 1),
        (lambda x: (x[:, :3], x[:, 3:6]), 1),
        (lambda x: (x[0, 1:5], x[1:5, 2]), 1),
        (lambda x: (x[1, 1:5], x[0:8:2, 2]), 2),
    ],
)
def test_writes_of_symbolic_sizes_may_share_a_storage(hard, views, compiles):
    from torch._dynamo.testing import CompileCounterWithBackend

    step, counter = bumping(hard, False, views), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, dynamic=True)
    for shape in ((9, 10), (11, 12)):
        compiled(ours := torch.zeros(shape))
        step(theirs := torch.zeros(shape))
        assert_same(ours, theirs)
    assert counter.frame_count <= compiles


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_jit_trace_keeps_a_write_to_a_list(hard):
    def step(x, y):
        hard.bump_each([x, doubled := y * 2])
        hard.bump(x, doubled)
        return x + doubled

    traced = torch.jit.trace(step, (torch.zeros(2), torch.zeros(2)), check_trace=False)
    for _ in range(3):  # TorchScript optimises a graph once it has run
        assert_same(traced(x := torch.zeros(2), torch.ones(2)), torch.full([2], 15.0))
        assert_same(x, torch.full([2], 2.0))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_each_call_of_a_hand_written_kernel_draws_anew(hard, backend):
    def differences(x):
        hard.add_noise(first := x.detach().clone())
        hard.add_noise(second := x.detach().clone())
        return hard.noisy(x) - hard.noisy(x), first - second

    x = torch.zeros(64, requires_grad=True)
    assert all(each.any() for each in torch.compile(differences, backend=backend)(x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_checkpoint_repeats_the_draws_of_a_kernel(hard, backend):
    def squared(x):
        return checkpoint(lambda x: hard.noisy(x) ** 2, x, use_reentrant=False)

    x = torch.zeros(64, requires_grad=True)
    out = torch.compile(squared, backend=backend, fullgraph=True)(x)
    assert_same(torch.autograd.grad(out.sum(), x)[0], 2 * out.sqrt())

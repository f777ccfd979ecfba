"""A mesh whose ranks are threads of this process, so that any shape of mesh is cheap."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.testing._internal.distributed import multi_threaded_pg

from support.projects import TIMEOUT

_numbers = itertools.count()


def on_threads(shape, function):
    """Returns what `function(mesh)` gives on each rank."""
    count, store = math.prod(shape), dist.HashStore()
    # Plans are cached by the mesh, and a thread of an earlier one may come back as another rank.
    names = tuple(f"dim{next(_numbers)}" for _ in shape)

    def rank(number):
        try:
            dist.init_process_group("threaded", rank=number, world_size=count, store=store)
            return function(init_device_mesh("cpu", shape, mesh_dim_names=names))
        except BaseException as error:
            multi_threaded_pg.ProcessLocalGroup.exception_handle(error)  # the others stop waiting
            raise
        finally:
            dist.destroy_process_group()

    # With a CUDA build and no GPU, the first fake mode leaves torch a pointer into its thread.
    with FakeTensorMode():
        pass
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    world = multi_threaded_pg._install_threaded_pg()
    if not hasattr(world, "comms"):  # torch 2.11 reads it, but has forgotten it here
        world.comms = []
    try:
        with ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(rank, number) for number in range(count)]
            errors = [each.exception(TIMEOUT) for each in futures]
        for error in sorted(filter(None, errors), key=lambda each: isinstance(each, SystemExit)):
            raise error
        return [each.result() for each in futures]
    finally:
        multi_threaded_pg.ProcessLocalGroup.reset()
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def spread(whole, mesh, placements):
    """The parts of a Partial differ from each other. Threads cannot share random numbers."""
    value = whole.detach()
    for each, place, count in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if each.is_partial():
            value = torch.ones_like(value) if place else value - (count - 1)
    plain = [Replicate() if each.is_partial() else each for each in placements]
    local = distribute_tensor(value.clone(), mesh, plain, src_data_rank=None).to_local()
    strides = torch.empty(whole.shape, device="meta").stride()
    placed = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=strides)
    return placed.requires_grad_(whole.requires_grad)

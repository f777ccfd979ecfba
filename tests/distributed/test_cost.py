"""The cost model, and collectives in a process that has no peers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import opwright
from opwright.cost import Cluster, Collective, Link, fit_link, phases
from opwright.distributed import record_collectives, register_ring, simulated_world
from support.projects import ROOT, example, run_cli

CLUSTER = Cluster(8, Link(1e-6, 1e11, {"all_gather": Link(2e-6, 1e10)}), Link(1e-5, 1e9))


@pytest.mark.parametrize(
    ("kind", "ranks", "seconds"),
    [
        ("all_reduce", range(1), 0),
        ("all_reduce", range(8), 14e-6 + 14e6 / 1e11),
        ("reduce_scatter", range(8), 7e-6 + 7e6 / 1e11),
        ("all_gather", range(4), 6e-6 + 24e6 / 1e10),
        ("all_to_all", range(8), 7e-6 + 7e6 / 1e11),
        ("all_reduce", range(0, 32, 8), 4e-5 + 12e6 / 1e9),
        ("all_reduce", range(32), 14e-6 + 14e6 / 1e11 + 4e-5 + 1.5e6 / 1e9),
    ],
)
def test_a_ring_within_a_machine_and_a_tree_across(kind, ranks, seconds):
    assert CLUSTER.seconds(Collective(kind, 8_000_000, ranks)) == pytest.approx(seconds)


def test_a_fit_finds_the_link_that_made_its_times():
    calls = [Collective("all_reduce", 10**power, range(4)) for power in (3, 5, 8)]
    link = fit_link([(phases(call, 8)[0], CLUSTER.seconds(call)) for call in calls])
    assert (link.latency, link.bandwidth) == pytest.approx((1e-6, 1e11))


def test_a_cluster_file(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(CLUSTER.to_toml())
    assert Cluster.read(path) == CLUSTER
    for old, new, message in (
        ("latency", "latancy", "did you mean `latency`"),
        ("1.000e+11", "0", "must be positive"),
        ("= 8", '= "8"', "needs a number"),
    ):
        path.write_text(CLUSTER.to_toml().replace(old, new))
        with pytest.raises(opwright.OpwrightError, match=message):
            Cluster.read(path)
    with pytest.raises(opwright.OpwrightError, match="needs the link `across`"):
        Cluster(2, Link(1, 1)).seconds(Collective("all_reduce", 8, range(4)))
    with pytest.raises(opwright.OpwrightError, match="has no `send`"):
        CLUSTER.seconds([Collective("send", 8, range(4))])


def test_explain_prices_a_call(capsys, tmp_path):
    (path := tmp_path / "cluster.toml").write_text(CLUSTER.to_toml())
    shared = [ROOT, "--mesh=4x8", "--cluster", path]
    printed = run_cli(capsys, "explain", "cos", *shared, "--arg=x=2000x1000:P,R")[1]
    assert "all-reduce on mesh dim 0: 12000000 bytes in 12.04 ms" in printed
    printed = run_cli(capsys, "explain", "mp_allreduce_sum", *shared, "--arg=x=2000x1000")[1]
    assert "each of its 8 ranks sends 14000000 bytes in 0.154 ms" in printed


def test_measure_starts_its_own_ranks(capfd, tmp_path):
    path = tmp_path / "cluster.toml"
    status, printed, _ = run_cli(capfd, "measure", path, "--largest=16384")
    assert (status, "all_reduce          2         4096" in printed) == (0, True)
    assert Cluster.read(path).seconds(Collective("all_gather", 4096, range(2))) > 0


def test_a_step_on_a_mesh_larger_than_this_machine(ops):
    layers = example("parallel_layers")
    with simulated_world(512, rank=9):
        mesh = init_device_mesh("cpu", (128, 4))
        register_ring(1, mesh.get_group(1))
        weights = {name: each.to("meta") for name, each in layers.random_weights().items()}
        spread = layers.distribute(weights, mesh)
        shards = {name: each.to_local() for name, each in spread.items()}
        x = torch.empty(2, 1024, 16, device="meta", requires_grad=True)
        with record_collectives() as made:
            layers.decoder_layer(x, shards, layers.Region(1)).sum().backward()
            layers.derived(layers.decoder_layer, x, spread, mesh).sum().backward()
            dist.all_reduce(torch.ones(3), group=mesh.get_group(0))
    assert made == [
        *[Collective("all_reduce", 131072, (8, 9, 10, 11))] * 8,
        Collective("all_reduce", 12, tuple(range(1, 512, 4))),
    ]


def test_a_missing_process_group_is_an_error(ops):
    for name in ("mp_allreduce_sum", "c_identity", "all_reduce", "all_gather", "c_split"):
        with pytest.raises(opwright.RingError, match="init_process_group"):
            getattr(ops, name)(torch.ones(2))
    with pytest.raises(opwright.RingError, match="0 is the default group"):
        register_ring(0, None)
    with pytest.raises(TypeError, match="needs a ProcessGroup"):
        register_ring(1, [0, 1])


def test_the_signature_of_mp_allreduce_sum(ops):
    found = ops.legacy.signature("mp_allreduce_sum")
    assert (found.inputs, found.attrs, found.outputs) == (("X",), (), ("Out",))
    with pytest.raises(NotImplementedError, match="xpu: int32, float16, float32"):
        ops.mp_allreduce_sum(torch.ones(2, dtype=torch.int8))

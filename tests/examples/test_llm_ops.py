"""examples/llm_ops in the models of transformers: tiny ones, or with `make test-llama` SmolLM2."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from support.llm_ops import load_part
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

pytestmark = pytest.mark.xdist_group("llm_ops")

TINY = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="module")
def patch():
    layers = "rms_norm", "swiglu", "packed_swiglu", "geglu", "gated_linear", "rope"
    load_part(*layers, "cross_entropy", "linear_cross_entropy", dtypes=("float32", "bfloat16"))
    return import_module("llm_ops.models").patch


def tiny(family, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY, **changes))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def ops_in(model, tokens):
    with torch.profiler.profile() as profile:
        model(tokens, labels=tokens)
    return {each.name.removeprefix("llm_ops::") for each in profile.events() if "llm_" in each.name}


def losses_of(model, tokens):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        (loss := model(tokens, labels=tokens.where(tokens > 9, -100)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def assert_alike(patch, plain, gate):
    ours = patch(copy.deepcopy(plain))
    tokens = torch.randint(3, 211, (2, 24), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert ops_in(ours.eval(), tokens) == {"rms_norm", gate, "rope", "cross_entropy"}
    fused = gate if gate == "packed_swiglu" else "gated_linear"
    assert ops_in(ours, tokens) == {"rms_norm", fused, "rope", "cross_entropy"}
    assert ops_in(ours.train(), tokens) == {"rms_norm", fused, "rope", "linear_cross_entropy"}
    plain.train()
    assert not ops_in(plain, tokens)
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    assert_same(*(each.generate(tokens[:1], **options) for each in (ours, plain)))
    assert_same(*([*losses_of(each, tokens)] for each in (ours, plain)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "phi3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
)
def test_a_patched_model_decodes_and_trains_as_before(patch, request, family):
    name = request.config.getoption("--llama") if family == "llama" else None
    plain = AutoModelForCausalLM.from_pretrained(name).float() if name else tiny(family)
    assert_alike(
        patch, plain, "geglu" if "gemma" in family else "packed_" * (family == "phi3") + "swiglu"
    )


def read_at_once(model, output):
    return output.loss + output.logits.square().mean()


def read_by_a_function(model, output):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    return output.loss + Doubled.apply(output["logits"]).square().mean()


def hooked(hook):
    return lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: hook(logits))


def with_hooked_mlp(model):
    first, second = (each.mlp.down_proj for each in model.model.layers)
    first.register_forward_pre_hook(lambda _, inputs: inputs[0] * 3)
    second.register_full_backward_pre_hook(lambda _, grads: (-grads[0],))


def with_other_activations(model):
    first, second = (each.mlp for each in model.model.layers)
    name = "act_fn" if hasattr(first, "act_fn") else "activation_fn"
    setattr(first, name, torch.nn.ReLU())
    getattr(second, name).register_forward_hook(lambda _, __, gate: gate * 3)


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def watched_by_a_hook(model, output):
    output.logits.float().register_hook(torch.neg)
    return read_at_once(model, output)


def changed_for_a_function(model, output):
    output.logits.mul_(3)
    output.logits = output.logits.contiguous()
    return read_by_a_function(model, output)


def with_partial_backward_hook(model):
    model.lm_head.register_backward_hook(
        lambda _, grads, __: tuple(each if each is None else 2 * each for each in grads)
    )


def with_adapter(model):
    model.lm_head = torch.nn.Sequential(torch.nn.Tanh(), model.lm_head)


@pytest.mark.parametrize(
    ("change", "use"),
    [
        (id, read_at_once),
        (id, read_by_a_function),
        (hooked(lambda logits: logits * 3), read_at_once),
        (hooked(lambda logits: logits.mul_(3) is None or None), read_at_once),
        (hooked(lambda logits: logits.register_hook(torch.neg) is None or None), read_at_once),
        (with_adapter, read_at_once),
        (with_hooked_mlp, read_at_once),
        (with_other_activations, read_at_once),
        (id, watched_by_a_hook),
        (id, changed_for_a_function),
        (with_partial_backward_hook, read_at_once),
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_logits_that_are_read_or_changed_stay_right(patch, family, change, use):
    plain, tokens, found = tiny(family), torch.arange(9)[None], []
    for model in (patch(copy.deepcopy(plain)), plain):
        change(model)
        loss = use(model, model(tokens, labels=tokens))
        found.append([loss, *torch.autograd.grad(loss, [*model.parameters()])])
    assert_same(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [lambda x: x.mul_(3), torch.Tensor.retain_grad])
def test_a_function_that_would_bypass_a_change_of_the_logits_is_refused(patch, change):
    model, tokens = patch(tiny("llama")), torch.arange(9)[None]
    change((output := model(tokens, labels=tokens)).logits)
    with pytest.raises(RuntimeError, match="changed in place or given a hook"):
        read_by_a_function(model, output).backward()


@pytest.mark.parametrize("inside", [id, torch.sum])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_that_a_checkpoint_returns_have_a_gradient(patch, family, inside):
    plain, tokens, found = tiny(family), torch.arange(9)[None], []

    def run(model, embedded):
        output = model(inputs_embeds=embedded, labels=tokens, use_cache=False)
        inside(output.logits)
        return output.loss, output.logits

    for model in (patch(copy.deepcopy(plain)), plain):
        loss, logits = checkpoint(run, model, model.model.embed_tokens(tokens), use_reentrant=True)
        (loss + logits.mul(2).square().mean()).backward()
        found.append([each.grad for each in model.parameters()])
    assert_same(*found, rtol=1e-4, atol=1e-4)


def test_the_logits_show_their_changes_in_place(patch):
    tokens = torch.arange(9)[None]
    logits = patch(tiny("llama"))(tokens, labels=tokens).logits
    logits.squeeze_(0)
    assert (logits.shape, len(logits)) == ((9, 211), 9)
    with torch.no_grad():
        logits = patch(tiny("llama"))(tokens, labels=tokens).logits
    logits.requires_grad_()
    assert logits.requires_grad


def test_a_loss_function_of_the_user_is_kept(patch):
    with_own_loss(plain := tiny("llama"))
    models, tokens = (patch(copy.deepcopy(plain)), plain), torch.arange(9)[None]
    assert_same(*([*losses_of(each, tokens)] for each in models), rtol=0, atol=1e-4)


def retained(output):
    output.logits.retain_grad()
    (2 * output.loss + output.logits.square().mean()).backward()
    return output.logits.grad


def asked_for(output):
    return torch.autograd.grad(output.loss, output.logits)[0]


def accumulated(output):
    output.loss.backward(inputs=[output.logits])
    return output.logits.grad


@pytest.mark.parametrize("gradient", [retained, asked_for, accumulated])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_logits_get_their_gradient_from_a_fused_loss(patch, family, gradient):
    plain, tokens = tiny(family), torch.arange(9)[None]
    models = patch(copy.deepcopy(plain)), plain
    found = [[gradient(each(tokens, labels=tokens)), each.lm_head.weight.grad] for each in models]
    assert_same(*found, rtol=1e-4, atol=1e-5)


def test_a_gradient_of_the_logits_that_would_miss_a_part_is_refused(patch):
    model, tokens = patch(tiny("llama")), torch.arange(9)[None]

    def after_a_use_of_the_loss(output):
        loss = 2 * output.loss
        output.logits.retain_grad()
        loss.backward()

    for late in (
        after_a_use_of_the_loss,
        lambda output: (output.loss.mul_(2), output.logits.retain_grad()),
        lambda output: (output.logits * 2, output.logits.retain_grad()),
        lambda output: torch.autograd.grad(read_at_once(model, output), output.logits),
    ):
        with pytest.raises(RuntimeError, match="before you use the loss or the logits"):
            late(model(tokens, labels=tokens))


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 0}])
@pytest.mark.parametrize("training", [True, False])
def test_a_batch_with_no_label_has_gradients_of_zero(patch, training, options):
    plain, tokens, found = tiny("llama").train(training), torch.arange(9)[None], []
    for model in (patch(copy.deepcopy(plain)), plain):
        loss = model(tokens, labels=torch.full_like(tokens, -100), **options).loss
        found.append([loss.isnan(), *torch.autograd.grad(loss, [*model.parameters()])])
    assert_same(*found)


def test_a_mean_over_no_row_has_gradients_of_zero(patch):
    logits = torch.randn(4, 9, requires_grad=True)
    loss = import_module("llm_ops.losses").mean_cross_entropy(logits, torch.full([4], -100))
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_patched_mlp_compiles_to_one_graph(patch, family):
    mlp, x = patch(tiny(family)).model.layers[0].mlp, torch.randn(5, 48)
    assert_same(torch.compile(mlp, backend="eager", fullgraph=True)(x), mlp(x), rtol=0, atol=1e-4)


def test_logits_are_those_of_the_call_whenever_they_are_read(patch):
    model, tokens = patch(tiny("llama")), torch.arange(9)[None]
    expected = model(tokens).logits
    output = model(tokens, labels=tokens)
    with torch.profiler.profile() as profile:
        assert (output.logits.float().shape, output.logits.dtype) == (
            expected.shape,
            expected.dtype,
        )
    assert not any("linear" in each.name for each in profile.events())
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_same(pickle.loads(pickle.dumps(output.logits.detach())), expected)
    weight = model.lm_head.weight
    for change in (
        torch.optim.AdamW([weight], fused=True).step,
        lambda: weight.data.mul_(2),
        weight.detach()[3, 5].zero_,
        lambda: setattr(weight, "data", weight.data.repeat(2, 1)),
        model.double,
    ):
        output = model(tokens, labels=tokens)
        change()
        with pytest.raises(RuntimeError, match="has changed since the call"):
            output.logits.sum()


def test_an_mlp_saves_only_its_two_projections(patch):
    mlp, saved = patch(tiny("llama", mlp_bias=True)).model.layers[0].mlp, []
    x = torch.randn(37, 48, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = mlp(x)
    assert len({each.data_ptr() for each in saved if each.shape == (37, 100)}) == 2
    with torch.no_grad():
        assert_same(found.detach(), mlp(x), rtol=1e-5, atol=1e-4)


def test_a_checkpointed_model_may_leave_training_mode_before_its_backward_pass(patch):
    plain, tokens, found = tiny("llama"), torch.arange(9)[None], []
    for model in (patch(copy.deepcopy(plain)), plain):
        loss = checkpoint(model.model, tokens, use_cache=False, use_reentrant=False)[0].sin().sum()
        model.eval()
        loss.backward()
        found.append([each.grad for each in model.model.parameters()])
    assert_same(*found, rtol=1e-4, atol=1e-4)


def test_the_fused_loss_under_autocast(patch):
    plain, tokens = tiny("llama"), torch.arange(9)[None]
    with torch.autocast("cpu", torch.bfloat16):
        ours, expected = (
            each(tokens, labels=tokens) for each in (patch(copy.deepcopy(plain)), plain)
        )
    assert ours.logits.dtype == ours.logits.clone().dtype == expected.logits.dtype
    assert_same(ours.loss, expected.loss, rtol=1e-2, atol=0)


def test_a_patched_model_can_be_pickled(patch):
    model, tokens = patch(tiny("llama")), torch.arange(9)[None]
    again = pickle.loads(pickle.dumps(model))
    assert ops_in(again, tokens) == ops_in(model, tokens)
    assert_same(*(each(tokens, labels=tokens).loss for each in (again, model)))


@pytest.mark.parametrize(
    ("family", "narrow"),
    [("llama", "norm"), ("qwen3", "norm"), ("gemma", "norm"), ("llama", "embed_tokens")],
)
def test_a_patched_model_takes_the_mixed_dtypes_that_the_plain_one_does(patch, family, narrow):
    plain, tokens = tiny(family, tie_word_embeddings=False), torch.arange(9)[None]
    for name, module in plain.named_modules():
        if name.endswith(narrow):
            module.bfloat16()
    models = patch(copy.deepcopy(plain)), plain
    losses = [each(tokens, labels=tokens).loss for each in models]
    assert_same(*losses, rtol=1e-5, atol=0)
    found = (
        torch.autograd.grad(y, m.model.norm.weight) for y, m in zip(losses, models, strict=True)
    )
    assert_same(*found, rtol=1e-2, atol=1e-4)


@pytest.mark.slow
def test_the_losses_take_plain_labels_beside_sharded_logits(patch):
    model, logits = patch(tiny("llama")), torch.randn(2, 5, 211, requires_grad=True)
    labels, weight = torch.tensor([[1, 7, -100, 210, 3]] * 2), torch.rand(211)
    mean_cross_entropy = import_module("llm_ops.losses").mean_cross_entropy

    def loss(x):
        own = mean_cross_entropy(x, labels, weight, z_weight=0.1)
        return own + model.loss_function(x, labels, 211)

    def on_rank(mesh):
        result = loss(x := spread(logits, mesh, [Shard(2)]))
        return [result.full_tensor(), torch.autograd.grad(result, x)[0].full_tensor()]

    expected = [result := loss(logits), torch.autograd.grad(result, logits)[0]]
    with loss_parallel():
        assert_same(on_threads((2,), on_rank), [expected] * 2)


def test_a_column_of_labels_is_refused(patch):
    losses, logits, label = import_module("llm_ops.losses"), torch.randn(4, 9), torch.arange(4)
    expected = torch.nn.functional.cross_entropy(logits, label)
    assert_same(losses.mean_cross_entropy(logits.view(2, 2, 9), label.view(2, 2)), expected)
    for function, rows in ((losses.mean_cross_entropy, logits), (losses.mean_of_rows, label)):
        with pytest.raises(ValueError, match=r"`label` has shape \[4, 1\], but must have \[4\]"):
            function(rows, label[:, None])
    with pytest.raises(RuntimeError, match="label"):
        import_module("llm_ops").cross_entropy(logits, label[:, None])


@pytest.mark.parametrize(
    ("normaliser", "count", "expected"),
    [
        ("grpo", None, 3.25),
        ("bnpo", None, 8 / 3),
        ("dapo", torch.tensor(16), 0.5),
        ("dr_grpo", 8, 0.5),
        ("luspo", None, 4),
    ],
)
def test_the_normalisers_of_a_policy_loss(patch, normaliser, count, expected):
    loss = torch.tensor([[1, 2], [5, torch.nan]])
    reduce = import_module("llm_ops.losses").reduce_policy_loss
    assert reduce(loss, loss.isfinite(), normaliser, count).item() == pytest.approx(expected)


def test_a_model_that_is_not_known_is_refused(patch):
    mapped = tiny("llama")
    mapped.model.norm.forward = mapped.model.norm.forward
    for model, message in (
        (mapped, "whose `forward`s are replaced"),
        (tiny("olmo"), "cannot patch a OlmoForCausalLM"),
        (tiny("llama", hidden_act="relu"), "whose activation is 'relu'"),
        (torch.nn.Linear(1, 1), "cannot patch a Linear"),
    ):
        before = list(map(type, model.modules()))
        with pytest.raises(ValueError, match=message):
            patch(model)
        assert list(map(type, model.modules())) == before

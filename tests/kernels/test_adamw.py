import copy

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels.check.compare import assert_accurate

SHAPES = [(70, 1000), (3,), (), (0, 2), (5, 7)]


def make(backend, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).bfloat16() for shape in SHAPES]
    values[-1] = values[-1].T.contiguous().T
    return [torch.nn.Parameter(x.to(backend.device, dtype)) for x in values]


def run(optimizer, params, steps, first=0):
    """The second parameter is skipped at times, and the first has an inactive block."""
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = (torch.rand(param.shape, generator=generator) + 0.5).bfloat16().to(param)
        if step % 2:
            params[0].grad[40:] = 0
            params[1].grad = None
        optimizer.step()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.5)])
def test_gives_the_results_of_torch(backend, dtype, betas):
    settings = {"lr": 0.05, "betas": betas, "eps": 1e-4, "weight_decay": 0.1}
    ours, plain, exact = make(backend, dtype), make(backend, dtype), make(backend, torch.float64)
    run(ek.SlicedAdamW(ours, **settings), ours, 4)
    for params in plain, exact:
        run(torch.optim.AdamW(params, **settings), params, 4)
    for i, versions in enumerate(zip(ours, plain, exact, strict=True)):
        assert_accurate(f"parameter {i}", *versions, dtype)


@pytest.mark.parametrize("order", [1, -1])
def test_exchanges_state_with_torch(family, order):
    params, expected = make(family), make(family)
    run(torch.optim.AdamW(expected), expected, 5)
    first, second = (kind(params) for kind in (ek.SlicedAdamW, torch.optim.AdamW)[::order])
    run(first, params, 3)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run(second, params, 2, first=3)
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("active_only", [False, True])
@pytest.mark.parametrize("overflows", [False, True])
def test_it_can_zero_the_gradients_and_makes_the_same_step(backend, active_only, overflows):
    for count in 4, 5:  # the fifth parameter is not contiguous
        sides = make(backend)[:count], make(backend)[:count]
        for params, zero_grads in zip(sides, (True, False), strict=True):
            optimizer = ek.SlicedAdamW(params, active_only=active_only)
            optimizer.found_inf = backend.tensor(float(overflows))
            for param in params:
                param.grad = param.detach().round() + 1
            optimizer.step(zero_grads=zero_grads)
            assert any(param.grad.any() for param in params) != zero_grads
        torch.testing.assert_close(*sides, rtol=0, atol=0)


def test_active_only_leaves_the_rest_alone(backend):
    layer = ek.SlicedLinear(40, 6, device=backend.device)
    optimizer = ek.SlicedAdamW(layer.parameters(), lr=0.1, active_only=True)
    layer(backend.randn(3, 40)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()

    dense = copy.deepcopy(layer)
    dense_optimizer = torch.optim.AdamW(dense.parameters())
    dense_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    state = optimizer.state[layer.weight]
    before = [x.clone() for x in (layer.weight, state["exp_avg"], state["exp_avg_sq"])]
    x = backend.randn(3, 21)
    for module, stepper in (layer, optimizer), (dense, dense_optimizer):
        module(x, 4).square().sum().backward()
        stepper.step()

    torch.testing.assert_close(layer.weight[:4, :21], dense.weight[:4, :21])
    assert not torch.equal(dense.weight[4:], before[0][4:])
    for old, new in zip(before, (layer.weight, state["exp_avg"], state["exp_avg_sq"]), strict=True):
        assert torch.equal(new[4:], old[4:])
        assert torch.equal(new[:, 21:], old[:, 21:])


def test_grad_scaler_unscales_and_skips_overflows(backend):
    param, expected = (torch.nn.Parameter(torch.ones(9, device=backend.device)) for _ in range(2))
    optimizer = ek.SlicedAdamW([param], lr=backend.tensor(0.1), eps=1.0)
    plain = torch.optim.AdamW([expected], lr=0.1, eps=1.0)
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024)
    for factor in 2.0, torch.inf, 3.0:
        optimizer.zero_grad()
        scaler.scale((param * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            expected.grad = torch.full_like(expected, factor)
            plain.step()
        torch.testing.assert_close(param, expected)
        torch.testing.assert_close(
            optimizer.state[param], plain.state[expected], check_device=False
        )
    assert scaler.get_scale() == 512


def test_more_tensors_than_one_launch_takes_at_unaligned_addresses(family):
    params = [torch.nn.Parameter(x) for x in torch.zeros(260, 3, device=family.device)]
    for i, param in enumerate(params):
        param.grad = torch.full_like(param, i - 99.5)
    ek.SlicedAdamW(params, lr=1).step()
    torch.testing.assert_close(torch.stack(params), -torch.stack([p.grad for p in params]).sign())


def test_autograd_notices_the_update(family):
    param = torch.nn.Parameter(family.randn(3))
    loss, param.grad = param.square().sum(), family.randn(3)
    ek.SlicedAdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_of_another_shape_is_refused_before_any_update(family):
    params = make(family)
    optimizer = ek.SlicedAdamW(params)
    run(optimizer, params, 1)
    optimizer.state[params[1]]["exp_avg"] = family.randn(2)
    before = params[0].clone()
    with pytest.raises(ValueError, match=r"exp_avg is \[2\].* parameter is \[3\]"):
        optimizer.step()
    assert torch.equal(params[0], before)


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
def test_a_moment_without_storage_is_refused_before_any_update(name):
    params = [torch.nn.Parameter(torch.ones(2, 1, 3, 4)) for _ in range(2)]
    optimizer = ek.SlicedAdamW(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    before = params[0].detach().clone()
    optimizer.state[params[1]][name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no storage"):
        optimizer.step()
    assert (before < 1).all() and torch.equal(params[0], before)

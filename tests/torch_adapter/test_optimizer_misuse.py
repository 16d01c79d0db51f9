"""Whatever is done to an optimizer's tensors, the next step is right or raises before it writes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.unit_parameters import assert_all, ones

from rawkernels.model.torch import FusedAdam, FusedLamb


def after_a_step(params, **options):
    optimizer = FusedAdam(params, lr=0.1, **options)
    optimizer.step()
    return optimizer


def test_a_new_parameter_gradient_or_state_is_followed(device):
    (param,) = params = ones(device)
    optimizer = after_a_step(params)
    old, param.data = param.data, torch.full_like(param, 5)
    optimizer.step()
    assert_all([old, param], [0.9, 0.9, 4.9, 4.9])
    plan, old, param.grad = optimizer._plan, param.grad, -param.grad
    optimizer.step()
    assert_all([optimizer.state[param]["exp_avg"]], 0.071)
    assert optimizer._plan is plan
    optimizer.state.clear()
    optimizer.step()
    assert_all([optimizer.state[param]["exp_avg"]], -0.1)


@pytest.mark.parametrize("how", ["data", "entry"])
@pytest.mark.parametrize(
    ("key", "values"), [("step", [1, 2]), ("exp_avg", [0.1, 0.19]), ("exp_avg_sq", [1e-3, 1.999e-3])]
)
def test_one_of_many_state_tensors_is_replaced_while_the_old_one_lives(device, key, values, how):
    params = ones(device, 100)
    optimizer = after_a_step(params)
    state = optimizer.state[params[51]]
    old = state[key].data
    if how == "data":
        state[key].data = old.clone()
    else:
        state[key] = old.clone()
    optimizer.step()
    assert_all([old.flatten()[0], state[key].flatten()[0]], values)


#: What a program may hold on to, and how it gets from there to the first parameter's first moment.
WAYS_IN = {
    "optimizer": (lambda optimizer, p: optimizer, lambda held, p: held.state[p]["exp_avg"]),
    "state": (lambda optimizer, p: optimizer.state, lambda held, p: held[p]["exp_avg"]),
    "dictionary": (lambda optimizer, p: optimizer.state[p], lambda held, p: held["exp_avg"]),
    "tensor": (lambda optimizer, p: optimizer.state[p]["exp_avg"], lambda held, p: held),
    "checkpoint": (lambda optimizer, p: optimizer.state_dict(), lambda held, p: held["state"][0]["exp_avg"]),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_state_that_is_moved_through_something_held_since_earlier_steps(device, way):
    (param, _), (hold, moment) = (params := ones(device, 2)), WAYS_IN[way]
    optimizer = after_a_step(params)
    held = hold(optimizer, param)
    for _ in range(2):
        optimizer.step()
    old = moment(held, param).data
    moment(held, param).data = old.clone()
    del held
    for _ in range(2):
        optimizer.step()
    assert_all([old[0], optimizer.state[param]["exp_avg"][0]], [1 - 0.9**3, 1 - 0.9**5])


def test_state_that_was_taken_before_the_first_step(device):
    (param,) = params = ones(device)
    optimizer = FusedAdam(params)
    held = optimizer.state
    optimizer.step()
    old, held[param]["exp_avg"] = held[param]["exp_avg"], torch.zeros_like(param)
    optimizer.step()
    assert_all([old, held[param]["exp_avg"]], 0.1)


def test_a_wrapper_that_inherits_and_forwards_sees_the_state():
    optimizer = after_a_step(ones("cpu"))
    wrapper = type("Wrapper", (FusedAdam,), {"__getattr__": lambda _, name: getattr(optimizer, name)})
    assert object.__new__(wrapper).state is optimizer.state


def test_a_gradient_that_changes_its_meaning_at_the_same_address(device):
    (param,) = params = ones(device, shape=(2, 2))
    param.grad[0, 1] = 0
    optimizer = after_a_step(params, betas=(0, 0))
    optimizer.step()
    param.grad = torch._neg_view(param.grad)
    optimizer.step()
    assert_all(params, [0.9, 1, 0.9, 0.9])
    param.grad = torch._neg_view(param.grad)
    optimizer.step()
    param.grad = param.grad.T
    optimizer.step()
    assert_all(params, [0.7, 0.9, 0.8, 0.7])


def test_entries_of_the_users_own_and_idle_parameters_need_no_new_plan(device):
    a, b = params = ones(device, 2)
    optimizer = after_a_step(params)
    optimizer.state[a]["note"], b.grad = "mine", None
    optimizer.step()
    plan = optimizer._plan
    optimizer.step()
    assert optimizer._plan is plan
    b.grad = torch.ones_like(b)
    optimizer.step()
    assert_all(params, [0.6, 0.6, 0.8, 0.8])


def test_another_layout_or_type_at_the_same_address(device):
    (param,) = params = ones(device, shape=(2, 2))
    param.grad[0, 1] = 0
    optimizer = after_a_step(params, betas=(0, 0))
    param.data = param.data.T
    optimizer.step()
    assert_all(params, [0.8, 0.9, 0.9, 0.8])

    (param,) = params = ones(device, 1, torch.float16)
    optimizer = after_a_step(params)
    for tensor in param, param.grad:
        tensor.data = tensor.data.view(torch.bfloat16).fill_(1)
    optimizer.step()
    assert_all(params, 0.8984375)


def test_values_that_are_set_later_reach_the_master_weights(device):
    (param,) = params = ones(device, 1, torch.float16)
    optimizer = after_a_step(params, master_weights=True)
    with torch.no_grad():
        param[0] = 3
    optimizer.step()
    assert_all([optimizer.state[param]["master_param"]], [2.9, 0.8])  # the second is still unrounded
    param.data = torch.full_like(param, 5)
    optimizer.step()
    plan = optimizer._plan
    optimizer.step()
    assert_all([optimizer.state[param]["master_param"]], 4.8)
    assert optimizer._plan is plan


@pytest.mark.parametrize(
    ("make", "moment"),
    [
        (lambda p: torch.autograd.grad(p.sgn().sum(), p)[0], 0.09),
        (lambda p: torch._neg_view(torch.ones_like(p)), -0.01),
        (lambda p: p.new_ones(1).expand(2), 0.19),
    ],
    ids=["unstored zeros", "negated", "expanded"],
)
def test_gradients_whose_memory_is_not_their_values(device, make, moment):
    (param,) = params = ones(device)
    optimizer = after_a_step(params)
    param.grad = make(param)
    optimizer.step()
    assert_all([optimizer.state[param]["exp_avg"]], moment)


def test_interleaved_parameters_with_one_gradient(device):
    matrix, grad = torch.ones(3, 2, device=device), torch.ones(3, device=device)
    params = [torch.nn.Parameter(column) for column in matrix.T]
    params[0].grad = params[1].grad = grad
    after_a_step(params).step()
    assert_all([matrix], 0.8)


def test_interleaved_parameters_beside_tensors_without_memory(device):
    matrix = torch.ones(3, 2, device=device)
    a, b, empty = params = [torch.nn.Parameter(t) for t in (*matrix.T, matrix.new_ones(0))]
    (a.grad,) = torch.autograd.grad(a.sgn().sum(), a)
    b.grad, empty.grad = torch.ones_like(b), torch.ones_like(empty)
    after_a_step(params)
    assert_all([a, b], [1, 1, 1, 0.9, 0.9, 0.9])


def offload(tensor):
    tensor.untyped_storage().resize_(0)


def offloaded_view(like):
    view = like.new_ones(6)[4:]
    offload(view)
    return view


#: Each takes two parameters and the state of the second.
BREAKAGES = {
    "tied across groups": (lambda a, b, state: setattr(b, "data", a.data), "overlaps"),
    "a parameter as a gradient": (lambda a, b, state: setattr(b, "grad", a.data), "overlaps"),
    "one tensor as both moments": (lambda a, b, state: state.update(exp_avg=state["exp_avg_sq"]), "overlaps"),
    "expanded": (lambda a, b, state: setattr(b, "data", b.data[:1].expand(2)), "share memory"),
    "shortened": (lambda a, b, state: setattr(b, "data", b.data[:1]), r"gradient of shape \[2\]"),
    "integer gradient": (lambda a, b, state: setattr(b.grad, "data", b.grad.int()), "dtype torch.int32"),
    "short moment": (lambda a, b, state: state.update(exp_avg=b.new_ones(1)), r"exp_avg of .* shape \[1\]"),
    "no tensor": (lambda a, b, state: state.update(exp_avg=0.0), "exp_avg of .* got a float"),
    "empty counter": (lambda a, b, state: state.update(step=b.new_ones(0)), r"step of .* shape \[0\]"),
    "offloaded moment": (lambda a, b, state: offload(state["exp_avg"]), "exp_avg of .* without memory"),
    "offloaded gradient": (lambda a, b, state: offload(b.grad), "gradient of .* without memory"),
    "offloaded bucket": (lambda a, b, state: setattr(b, "grad", offloaded_view(b)), "without memory"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_what_cannot_be_updated_is_refused_and_nothing_is_written(device, breakage):
    a, b = ones(device, 2)
    optimizer = after_a_step([{"params": [a]}, {"params": [b]}])
    change, message = BREAKAGES[breakage]
    change(a, b, optimizer.state[b])
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.step()
    assert_all([a, optimizer.state[a]["step"]], [0.9, 0.9, 1])


@pytest.mark.parametrize("kind", [FusedAdam, FusedLamb])
def test_two_threads_take_whole_steps_in_turn(device, kind):
    def train(threads):
        (param,) = ones(device, shape=(64, 64))
        param.grad = param.grad.T  # so that each step has temporaries
        optimizer = kind([param], lr=0.01)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: optimizer.step(), range(30)))
        return param

    assert torch.equal(train(2), train(1))


def test_lack_of_memory_says_how_much_and_what_to_lower(device, monkeypatch):
    optimizer = FusedAdam(ones(device, 3, torch.float16))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros_like", lambda like, dtype: like.new_empty(2**58))
        with pytest.raises(torch.OutOfMemoryError, match=r"needs 60 bytes for its state\. Lower"):
            optimizer.step()
    optimizer.step()
    assert_all([state["step"] for state in optimizer.state.values()], 1)


@pytest.mark.gpu
def test_parameters_on_two_devices_and_a_gradient_on_the_wrong_one(device):
    params = ones(device) + ones("cpu")
    optimizer = after_a_step(params)
    params[0].grad.data = params[0].grad.cpu()
    with pytest.raises(ValueError, match="on cpu, expected"):
        optimizer.step()
    assert_all(params, 0.9)

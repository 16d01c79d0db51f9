from pathlib import Path

import numpy as np
import pytest
from support.closeness import assert_close
from support.packages import needs

jax = needs("jax")
from rawkernels.model.jax import adamw  # noqa: E402

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "optimizers.npz")


def tree(seed):
    random = np.random.default_rng(seed)
    shapes = {"w": (5, 7), "b": (), "empty": (0,)}
    return [
        {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(2)
    ]


def joined(arrays):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(arrays)])


@pytest.mark.parametrize("in_place", [False, True])
def test_matches_deepspeed(in_place):
    def cut(flat):
        return [jax.numpy.array(part) for part in np.split(flat, np.cumsum(GOLDEN["sizes"])[:-1])]

    optimizer, params = adamw(0.01, weight_decay=0.1), cut(GOLDEN["start"])
    state, apply = optimizer.init(params), jax.jit(optimizer.apply, donate_argnums=(1, 2))
    for grads in GOLDEN["grads"]:
        if in_place:
            params, state = apply(cut(grads), state, params)
        else:
            updates, state = optimizer.update(cut(grads), state, params)
            params = jax.tree.map(jax.numpy.add, params, updates)
    assert_close("params", joined(params), GOLDEN["adam_mode1_correction1"], 1e-5)


@pytest.mark.parametrize(
    "mask", [None, [True, False], lambda params: jax.tree.map(lambda p: p.ndim > 1, params)]
)
def test_follows_optax_in_a_chain(mask):
    optax = needs("optax")
    settings = {"b1": 0.8, "eps": 1e-3, "weight_decay": 0.3, "mask": mask}
    ours, theirs = (make(optax.linear_schedule(1e-2, 1e-3, 30), **settings) for make in (adamw, optax.adamw))

    def train(optimizer):
        update, params, history = jax.jit(optimizer.update), tree(100), []
        state = optimizer.init(params)
        for step in range(30):
            updates, state = update(tree(step), state, params)
            params = optax.apply_updates(params, updates)
            history.append(joined(updates))
        return history, params

    chains = (optax.chain(optax.clip(1.0), optimizer) for optimizer in (ours, theirs))
    (updates, _), (expected, expected_params) = map(train, chains)
    assert_close("updates", updates, expected, 1e-4)  # Optax's float32 bias correction errs by 1e-5
    params = tree(100)
    state, apply = ours.init(params), jax.jit(ours.apply)
    for step in range(30):
        params, state = apply(jax.tree.map(lambda g: np.clip(g, -1, 1), tree(step)), state, params)
    assert_close("params", joined(params), joined(expected_params), 1e-5)


def test_narrow_parameters_and_untouched_arguments():
    params = {name: jax.numpy.ones(3, name) for name in ("bfloat16", "float16", "float32")}
    optimizer = adamw(0.1, weight_decay=0)
    start = optimizer.init(params)
    after, state = optimizer.apply(params, start, params)
    assert [float(p[0]) for p in after.values()] == pytest.approx([0.8984375, 0.89990234, 0.9], 1e-5)
    assert state.nu["float16"].dtype == np.float32
    assert all((p == 1).all() for p in params.values()) and not joined(start).any()


def test_resumes_from_optax():
    optax = needs("optax")
    theirs, params = optax.adam(0.1), np.ones(3, np.float32)
    state, update = theirs.init(params), jax.jit(theirs.update)
    for _ in range(3):
        updates, state = update(np.ones_like(params), state)
        params = params + np.asarray(updates)
    params, _ = adamw(0.1, weight_decay=0).apply(np.ones_like(params), state[0], params)
    assert_close("params", params, np.full(3, 0.6), 1e-4)


def test_split_and_whole_parameters_under_shard_map(mesh):
    optimizer, specs = adamw(0.1, weight_decay=0), [jax.P("data"), jax.P()]

    def step(params):
        return optimizer.apply(params, optimizer.init(params), params)[0]

    signs = np.array([1, -1], np.float32)
    after = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=specs))([signs, signs])
    assert_close("params", joined(after), [0.9, -0.9] * 2, 1e-5)


def test_bad_input():
    for options in {"nesterov": True}, {"eps_root": 1e-8}, {"mu_dtype": "bfloat16"}, {"eps": -1}:
        with pytest.raises(ValueError, match=f"^{next(iter(options))}: got"):
            adamw(0.1, **options)
    with pytest.raises(ValueError, match=r"^learning_rate: got -1"):
        adamw(-1)
    (init, update), params = adamw(0.1), tree(0)
    for arguments, message in [
        ((params, init(params)), "params: got None"),
        ((params, (), params), "state: got a tuple"),
        ((params[0], init(params), params), "updates: got PyTreeDef"),
        (
            ([params[0], params[1] | {"b": np.ones(2)}], init(params), params),
            r"updates\[1\]\['b'\]: got shape",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            update(*arguments)

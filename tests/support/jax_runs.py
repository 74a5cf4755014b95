"""Trains tiny Flax models on four CPU devices, for the tests that have the real JAX."""

import os

os.environ.update(
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="--xla_force_host_platform_device_count=4",
    ENABLE_ORBAX_PROMETHEUS_TELEMETRY="false",
)

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training import train_state

BATCH = np.sin(np.arange(16 * 8, dtype="float32")).reshape(16, 8)
OPTIMIZER = optax.adam(0.002)


class Network(linen.Module):
    dtype: Any

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(64, param_dtype=self.dtype)(x)
        return linen.Dense(32, param_dtype=self.dtype)(linen.BatchNorm(False)(x))


class State(train_state.TrainState):
    batch_stats: Any
    ema_params: Any
    key: Any


@functools.cache
def new_state(dtype="float32", typed_key=True):
    network = Network(jnp.dtype(dtype))
    variables = network.init(jax.random.key(0), BATCH)
    key = jax.random.key(1) if typed_key else jax.random.PRNGKey(1)
    more = {"ema_params": variables["params"], "key": key, **variables}
    return State.create(apply_fn=network.apply, tx=OPTIMIZER, **more)


@jax.jit
def train_step(state):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        output, changed = state.apply_fn(variables, BATCH, mutable="batch_stats")
        return jnp.square(output - 1).mean(), changed

    gradients, changed = jax.grad(loss, has_aux=True)(state.params)
    state = state.apply_gradients(grads=gradients, key=jax.random.split(state.key)[0], **changed)
    return state.replace(ema_params=optax.incremental_update(state.params, state.ema_params, 0.5))


def training(count=3, **options):
    """The state after each of the first steps."""
    states = [new_state(**options)]
    for _ in range(count):
        states.append(train_step(states[-1]))
    return states[1:]


class NnxNetwork(nnx.Module):
    def __init__(self, dtype):
        rngs = nnx.Rngs(0)
        # More than ten layers, so that the order of their names is not that of their numbers.
        self.layers = nnx.List([nnx.Linear(8, 8, param_dtype=dtype, rngs=rngs) for _ in range(12)])
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(sum(layer(x) for layer in self.layers)))


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(BATCH) - 1).mean())(model))


def on_mesh(tree, shape):
    """Shards each matrix over a mesh of this shape, and replicates all else."""
    devices = np.array(jax.devices()[: shape[0] * shape[1]]).reshape(shape)
    mesh = jax.sharding.Mesh(devices, ("rows", "columns"))

    def place(leaf):
        axes = ("rows", "columns") if np.ndim(leaf) == 2 else ()
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))

    return jax.tree.map(place, tree)


def manager(folder, handler=None, **options):
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    return ocp.CheckpointManager(os.path.abspath(folder), options=options, item_handlers=handler)


def as_numpy(leaf):
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def mean_of(arrays):
    """NumPy's mean in float32, in the given order, and rounded once."""
    total = functools.reduce(np.add, (as_numpy(array).astype("float32") for array in arrays))
    return (total / np.float32(len(arrays))).astype(arrays[0].dtype)


def assert_average(found, trees):
    """`trees` are oldest first. Floats outside the optimizer are means, the rest the newest's."""
    leaves = [jax.tree.leaves_with_path(tree) for tree in (found, *reversed(trees))]
    assert [path for path, _ in leaves[0]] == [path for path, _ in leaves[1]]
    changed = 0
    for (path, leaf), *inputs in zip(*leaves):
        arrays, name = [as_numpy(array) for _, array in inputs], jax.tree_util.keystr(path)
        is_averaged = jnp.issubdtype(arrays[0].dtype, jnp.floating) and "opt_state" not in name
        expected = mean_of(arrays) if is_averaged else arrays[0]
        assert as_numpy(leaf).dtype == expected.dtype and np.array_equal(
            as_numpy(leaf), expected
        ), name
        changed += not np.array_equal(expected, arrays[0])
    assert changed > 0

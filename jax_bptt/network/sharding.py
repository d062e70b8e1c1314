"""Splitting the rows of a batch over devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_bptt.network.batch import is_concrete

Devices = Any
"""A `jax.sharding.Mesh`, a sequence of devices, or `None`."""


def as_mesh(devices: Devices) -> Mesh | None:
    """A mesh whose axes are all automatic, so that nothing else need name a sharding."""
    if devices is None:
        return None
    if isinstance(devices, Mesh):
        return Mesh(devices.devices, devices.axis_names)
    listed = isinstance(devices, Sequence) and len(devices) > 0
    if not listed or not all(isinstance(device, jax.Device) for device in devices):
        raise ValueError(f"mesh must be a Mesh or a list such as jax.devices(), not {devices!r}.")
    return Mesh(np.array(devices), ("batch",))


def over_rows(mesh: Mesh, local: Callable[..., Any], by_row: Any, shared: Any, rows: Any) -> Any:
    """`local(shared, rows, total)` on each device's rows, where `total` sums over devices.

    Rows of zeros are added so that the batch divides evenly. `by_row` is a prefix of
    the result, and true where that has rows; the rest must be the same on all devices.
    """
    batch = len(jax.tree.leaves(rows)[0])

    def pad(x: Array) -> Array:
        return jnp.concatenate([x, jnp.zeros_like(x, shape=(-batch % mesh.size, *x.shape[1:]))])

    def unpad(has_rows: bool, part: Any) -> Any:
        return jax.tree.map(lambda x: x[:batch], part) if has_rows else part

    split, whole = PartitionSpec(mesh.axis_names), PartitionSpec()

    def run(shared: Any, rows: Any) -> Any:
        result = jax.shard_map(
            lambda shared, rows: local(shared, rows, lambda x: lax.psum(x, mesh.axis_names)),
            mesh=mesh,
            in_specs=(whole, split),
            out_specs=jax.tree.map(lambda has_rows: split if has_rows else whole, by_row),
            check_vma=False,
        )(shared, jax.tree.map(pad, rows) if batch % mesh.size else rows)
        return jax.tree.map(unpad, by_row, result)

    if jax.sharding.get_abstract_mesh().explicit_axes:
        automatic: Any = jax.sharding.auto_axes(run, out_sharding=whole)
        return automatic(shared, rows)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return run(shared, rows)


def like_inputs(inputs: Any, function: Callable[..., Any], by_row: bool) -> Callable[..., Any]:
    """`function`, with the compiler left to follow a sharding that is in the type of `inputs`.

    With `by_row`, every result has the batch first, and is split as that of the inputs is.
    """
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(inputs))
    if (sharding := next((s for s in shardings if any(s.spec)), None)) is None:
        return function

    def automatic(*arguments: Any) -> Any:
        rows = PartitionSpec(*sharding.spec[:1] if by_row else ())
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            wrapped: Any = jax.sharding.auto_axes(function, out_sharding=rows)
            return wrapped(*arguments)

    return automatic


def reachable(mesh: Mesh | None, tree: Any) -> Any:
    """The tree, with any array that is committed to other devices moved to the mesh."""
    if mesh is None:
        return tree

    def moved(x: Any) -> Any:
        committed = isinstance(x, Array) and is_concrete(x) and x.committed
        if committed and x.sharding.device_set != set(mesh.devices.flat):
            return jax.device_put(x, _whole(mesh))
        return x

    return jax.tree.map(moved, tree)


def replicate(mesh: Mesh | None, tree: Any) -> Any:
    """The tree on every device of the mesh, or on the default device."""
    if mesh is None:
        return jax.tree.map(jnp.asarray, tree)
    return jax.jit(lambda tree: tree, out_shardings=_whole(mesh))(reachable(mesh, tree))


def _whole(mesh: Mesh) -> NamedSharding:
    """Under `jax.set_mesh`, arrays must have axes of the kinds that it has set."""
    context = jax.sharding.get_abstract_mesh()
    if context.explicit_axes:
        devices = mesh.devices.reshape(context.axis_sizes)
        mesh = Mesh(devices, context.axis_names, context.axis_types)
    return NamedSharding(mesh, PartitionSpec())

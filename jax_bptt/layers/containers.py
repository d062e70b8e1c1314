"""Ways to join layers other than one after another."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.chain import Chain, Container
from jax_bptt.layers.contexts import Params, State, Step, pick
from jax_bptt.layers.protocol import Kind, Layer, Part, Size, takes_tokens
from jax_bptt.layers.stateless import Embed


class Residual(Chain):
    """The input plus what the layers make of it. They must give as many features as they take.

    Examples:
        >>> model = jb.Network(jb.Residual(jb.Dense(1, bias=False)))
        >>> print(model.apply((({"W": jnp.full((1, 1), 0.5)},),), [[[2.0]]])[0])
        [[[3.]]]
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        if self.ends_time:
            raise ValueError(f"{self} adds step to step, so its layers must keep the time axis.")

    def input_kind(self, output_kind: Kind) -> Kind:
        return _only_features(self, output_kind)

    def advance(self, params: Params, state: State, inputs: Any, context: Any) -> tuple[Any, State]:
        outputs, state = super().advance(params, state, inputs, _for_features(self, context))
        if (size := inputs.shape[-1]) != outputs.shape[-1]:
            raise ValueError(
                f"{self} takes {size} features, but its layers give {outputs.shape[-1]}, so they "
                f"cannot be added. End it with Dense({size})."
            )
        return inputs + outputs, state


class Concat(Container):
    """Every branch sees the same input, and their outputs are joined along the features.

    Either all branches end the time axis, or none does.

    Examples:
        >>> model = jb.Network(jb.Concat(jb.Last(), jb.Mean()))
        >>> print(model.apply((({}, {}),), [[[1.0], [3.0]]])[0])
        [[3. 2.]]
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        if len({branch.ends_time for branch in layers}) > 1:
            raise ValueError(f"In {self}, either all branches must end the time axis, or none.")

    def init(self, key: Array, input_size: Size) -> Params:
        keys = jax.random.split(key, len(self.layers))
        return tuple(branch.init(k, input_size) for branch, k in zip(self.layers, keys))

    def parts(self, params: Params, input_size: Size) -> list[Part]:
        return [Part(*pair, input_size) for pair in zip(self.layers, params)]

    def output_size(self, params: Params, input_size: Size) -> Size:
        return sum(branch.output_size(p, input_size) for branch, p in zip(self.layers, params))

    def input_kind(self, output_kind: Kind) -> Kind:
        super().input_kind(output_kind)
        return functools.reduce(_for_both, (x.input_kind(output_kind) for x in self.layers))

    def advance(self, params: Params, state: State, inputs: Any, context: Any) -> tuple[Any, State]:
        calls = (self._call(i, params, state, inputs, context) for i in range(len(self.layers)))
        outputs, states = zip(*calls)
        return outputs if self.ends_time else _joined(outputs, context), sum(states, ())

    def finish(self, params: Params, outputs: Any, context: Step) -> Any:
        if not self.ends_time:
            return outputs
        branches = enumerate(zip(self.layers, params, outputs))
        return _joined([x.finish(p, y, context.part(i)) for i, (x, p, y) in branches], context)


class Tied(Chain):
    """An embedding, then the layers, then logits from the embedding's own table: y = table h.

    The layers must give as many features as an embedded token has. The table starts with rows
    of unit length, so that the first logits are small.

    Examples:
        >>> model = jb.Network(jb.Tied(jb.Embed(100, 8), jb.GRU(8)))
        >>> params = model.init(jax.random.key(0), 1)
        >>> model.apply(params, np.zeros((2, 5), int))[0].shape
        (2, 5, 100)
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        if not isinstance(layers[0], Embed):
            raise ValueError(f"Tied takes an Embed first, and then layers, but got {layers[0]}.")

    def init(self, key: Array, input_size: Size) -> Params:
        embed, *rest = super().init(key, input_size)
        return {**embed, "table": embed["table"] * embed["table"].shape[1] ** -0.5}, *rest

    def output_size(self, params: Params, input_size: Size) -> Size:
        return len(params[0]["table"])

    def input_kind(self, output_kind: Kind) -> Kind:
        return super().input_kind(Layer.input_kind(self, output_kind))

    def advance(self, params: Params, state: State, inputs: Any, context: Any) -> tuple[Any, State]:
        outputs, state = super().advance(params, state, inputs, _for_features(self, context))
        return outputs if self.ends_time else self._logits(params, outputs), state

    def finish(self, params: Params, outputs: Any, context: Step) -> Any:
        outputs = super().finish(params, outputs, context)
        return self._logits(params, outputs) if self.ends_time else outputs

    def _logits(self, params: Params, outputs: Array) -> Array:
        table = params[0]["table"]
        if (size := table.shape[1]) != outputs.shape[-1]:
            raise ValueError(
                f"The table of {self} has vectors of {size}, but its layers give "
                f"{outputs.shape[-1]} features. End it with Dense({size})."
            )
        return outputs @ table.T


class Feedback(Chain):
    """Layers whose n outputs stand in for their first n inputs, wherever those are NaN.

    A NaN is replaced by the output of the step before, or by zero at the start and after a reset,
    and the gradient flows through it. So with the previous targets as the first inputs, numbers
    give teacher forcing, and NaN gives a forecast in closed loop or bridges a gap.

    Its state is the pair of its latest outputs and the state of its layers.

    Examples:
        >>> model = jb.Network(jb.Feedback(jb.Dense(1, bias=False)))
        >>> doubling = (({"W": jnp.full((1, 1), 2.0)},),)
        >>> print(model.apply(doubling, [[[1.0], [np.nan], [np.nan], [1.0]]])[0].ravel())
        [2. 4. 8. 2.]
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        if self.ends_time or not self.is_causal:
            raise ValueError(
                f"{self} needs each step's outputs before the next step, so its layers cannot "
                "look at the future or end the time axis."
            )

    @property
    def has_state(self) -> bool:
        return True

    def init_state(self, params: Params, input_size: Size) -> State:
        outputs = jnp.zeros(self.output_size(params, input_size))
        return outputs, super().init_state(params, input_size)

    def input_kind(self, output_kind: Kind) -> Kind:
        return _only_features(self, output_kind)

    def advance(
        self, params: Params, state: State, inputs: Any, context: Step
    ) -> tuple[Any, State]:
        previous, inner = state
        if (n := len(previous)) > len(inputs):
            raise ValueError(f"{self} feeds back {n} outputs, but has only {len(inputs)} inputs.")
        fed, rest = jnp.split(inputs, [n])
        inputs = jnp.concatenate([jnp.where(jnp.isnan(fed), previous, fed), rest])
        own = context._replace(perturbation=pick(context.perturbation, 1))
        outputs, inner = super().advance(params, inner, inputs, own)
        return outputs, (outputs, inner)


def _only_features(owner: Chain, output_kind: Kind) -> Kind:
    """The `input_kind` of a chain that works on its own inputs, besides handing them on."""
    if not isinstance(owner.kinds("features")[0], str):
        raise ValueError(f"{owner} takes one array of features. Put Embed and Select before it.")
    return Layer.input_kind(owner, output_kind)


def _for_features(owner: Layer, context: Any) -> Any:
    """The context for layers whose outputs their owner reads at every step."""
    return context if owner.is_causal else context._replace(output_kind="features")


def _joined(outputs: Any, context: Any) -> Array:
    """A branch may hand on tokens, which another branch embeds."""
    real = [y.astype(context.dtype) if jnp.isdtype(y.dtype, "integral") else y for y in outputs]
    return jnp.concatenate(real, -1)


def _for_both(first: Kind, second: Kind) -> Kind:
    """The kind of inputs that suits two branches."""
    if isinstance(first, dict) != isinstance(second, dict):
        raise ValueError("If one branch of a Concat starts with Select, all of them must.")
    if isinstance(first, dict):
        return first | {k: _for_both(first.get(k, kind), kind) for k, kind in second.items()}
    counts = list(filter(takes_tokens, (first, second)))
    return min(counts, default=first if first == second else "features")

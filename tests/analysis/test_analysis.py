import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, random_batch, random_params
from matplotlib.figure import Figure

import jax_bptt as jb
from jax_bptt.analysis import fixed_points, gradient_reach, lyapunov_spectrum

LINEAR = jb.Network(jb.Elman(2, lambda z: z, bias=False))


@dataclasses.dataclass(frozen=True)
class Map(jb.Cell):
    function: object

    def init(self, key, input_size):
        return {}

    def step(self, params, state, inputs):
        return self.function(state)


HENON = jb.Network(Map(2, lambda s: jnp.array([1 - 1.4 * s[0] ** 2 + s[1], 0.3 * s[0]])))


def linear(W):
    return ({"W": np.array(W, np.float32), "U": np.eye(2, dtype=np.float32)},)


def test_henon_spectrum():
    (spectrum,) = lyapunov_spectrum(HENON, ({},), np.zeros((1, 30_000, 0)))
    assert spectrum[0] == pytest.approx(0.419, abs=0.005)
    assert spectrum.sum() == pytest.approx(np.log(0.3), abs=1e-10)


def test_linear_spectrum_is_the_log_of_the_eigenvalues():
    params, inputs = linear([[0.25, 3], [0, -0.75]]), normal(0, 2, 400, 2)
    assert_close(lyapunov_spectrum(LINEAR, params, inputs), np.log([[0.75, 0.25]] * 2))
    assert_close(lyapunov_spectrum(LINEAR, params, inputs, count=1), np.log([[0.75]] * 2))


def test_a_trajectory_that_escapes_has_no_spectrum():
    with pytest.raises(FloatingPointError, match="infinity"):
        lyapunov_spectrum(HENON, ({},), np.zeros((1, 100, 0)), state=(np.full((1, 2), 9.0),))


def test_henon_has_two_saddles():
    points = [p for p in fixed_points(HENON, ({},), []) if p.is_fixed]
    roots = np.sort(np.roots([1.4, 0.7, -1]))
    assert_close(np.sort([p.state[0][0] for p in points]), roots)
    assert {p.stability for p in points} == {"saddle"}
    assert_close(np.prod(points[0].eigenvalues), -0.3)


def test_the_fixed_point_of_a_driven_linear_network():
    W = np.array([[0.5, -0.75], [0.75, 0.5]])
    (point,) = fixed_points(LINEAR, linear(W), [1, 2])
    assert_close(point.state[0], np.linalg.solve(np.eye(2) - W, [1, 2]))
    assert_close(np.sort_complex(point.eigenvalues), np.array([0.5 - 0.75j, 0.5 + 0.75j]))
    assert point.stability == "stable"


def test_a_slow_point_is_not_fixed():
    (point,) = fixed_points(jb.Network(Map(1, lambda x: x + x**2 + 1e-8)), ({},), [])
    assert (point.is_fixed, point.stability) == (False, "slow")
    assert point.residual == pytest.approx(1e-8, rel=1e-3)


def test_fixed_points_of_a_stack_stay_put():
    model = jb.Network(jb.LSTM(2), jb.Dense(2), jb.Dropout(0.5), jb.GRU(2), jb.Last(), jb.Dense(1))
    params = random_params(model, 1, dtype=np.float32)
    starts = model.states(params, normal(0, 2, 5, 1))
    point = fixed_points(model, params, [0.5], starts)[0]
    state = jax.tree.map(lambda x: x[None], point.state)
    assert_close(model.apply(params, np.full((1, 1, 1), 0.5), state)[1], state, 1e-6)
    assert len(point.eigenvalues) == 6


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "vanishes"), (1, "holds"), (2, "explodes")])
def test_reach_from_each_rows_own_last_target(gain, verdict):
    targets = np.ones((3, 12, 2))
    targets[0, 11] = np.nan
    batch = jb.Batch(np.zeros((3, 12, 2)), targets, lengths=[12, 5, 0])
    reach = gradient_reach(LINEAR, linear(gain * np.eye(2)), batch)
    assert_close(reach.sizes, np.sqrt(2) * float(gain) ** np.arange(11)[None], 1e-6)
    assert (reach.verdict, reach.steps) == (verdict, 6 if gain < 1 else 10)
    assert reach.rate == pytest.approx(np.log(gain), abs=1e-6)
    assert verdict in reach.plot(Figure().subplots()).get_title()


def test_reach_has_a_row_per_layer():
    model = jb.Network(jb.LSTM(2), jb.GRU(2), jb.Last())
    reach = gradient_reach(
        model, random_params(model, 1), random_batch(model, 2, 6, 1, lengths=[4, 2])
    )
    assert reach.sizes.shape == (2, 4) and (reach.sizes > 0).all()


def test_refusals():
    both_ways = jb.Network(jb.Bidirectional(jb.GRU(2)))
    with pytest.raises(ValueError, match="Bidirectional"):
        fixed_points(both_ways, random_params(both_ways, 1), [0])
    with pytest.raises(ValueError, match="2 features"):
        fixed_points(LINEAR, linear(np.eye(2)), [0])
    with pytest.raises(ValueError, match=r"end in \(2,\)"):
        fixed_points(LINEAR, linear(np.eye(2)), [0, 0], (np.zeros((4, 3)),))
    with pytest.raises(ValueError, match="count=3"):
        lyapunov_spectrum(HENON, ({},), np.zeros((1, 9, 0)), count=3)

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, random_params

import jax_bptt as jb


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"num_layers": 3, "nonlinearity": "relu"}),
        ("RNN", {"bidirectional": True, "bias": False}),
        ("GRU", {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        ("GRU", {"bias": False, "batch_first": True}),
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"bias": False}),
    ],
)
def test_outputs_states_and_gradients_are_torchs(torch, x64, kind, options):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(3, 4, dtype=torch.float64, **options).eval()
    model, params = jb.interop.from_torch(module)
    inputs, lengths, rnn = normal(0, 4, 6, 3), [4, 6, 1, 5], torch.nn.utils.rnn
    u = torch.tensor(inputs, requires_grad=True)
    packed, last = module(rnn.pack_padded_sequence(u, lengths, True, enforce_sorted=False))
    y = rnn.pad_packed_sequence(packed, batch_first=True)[0]
    y.sin().sum().backward()

    def loss(params, inputs):
        outputs, state = model.apply(params, inputs, lengths=lengths)
        return jnp.sin(outputs).sum(), (outputs, state)

    (grads, du), (outputs, state) = jax.grad(loss, (0, 1), has_aux=True)(params, inputs)
    assert_close((outputs, du), (y.detach().numpy(), u.grad.numpy()), 1e-9)
    theirs = torch.stack(last, 1).flatten(0, 1) if kind == "LSTM" else last
    assert_close(np.array(jax.tree.leaves(state)), theirs.detach().numpy(), 1e-9)
    cells = [g for g in jax.tree.leaves(grads, is_leaf=lambda x: isinstance(x, dict)) if g]
    for ours, weights in zip(cells, module.all_weights, strict=True):
        expected = dict(zip(["U", "W", "b", "b_hn"], (w.grad.numpy() for w in weights)))
        assert_close(
            ours, {k: expected[k][-4:] if k == "b_hn" else expected[k] for k in ours}, 1e-9
        )


def test_the_weights_are_copies_in_their_own_dtype(torch):
    for dtype in ("float32", "float64", "bfloat16"):
        module = torch.nn.GRU(1, 2, dtype=getattr(torch, dtype))
        before = module.bias_hh_l0.clone()
        _, (params,) = jb.interop.from_torch(module)
        assert torch.equal(module.bias_hh_l0, before)
        module.weight_hh_l0.data.zero_()
        assert params["W"].any() and {x.dtype.name for x in params.values()} == {dtype}


def test_what_torch_can_and_we_cannot_is_refused_by_name(torch):
    class Doubled(torch.nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    hooked = torch.nn.GRU(1, 2)
    hooked.register_forward_hook(lambda *_: None)
    for module, name in [
        (torch.nn.LSTM(1, 3, proj_size=2), "proj_size"),
        (torch.nn.GRUCell(1, 2), "GRUCell"),
        (Doubled(1, 2), "Doubled has its own forward"),
        (hooked, "hooks"),
    ]:
        with pytest.raises(ValueError, match=name):
            jb.interop.from_torch(module)


@pytest.mark.parametrize(
    "layers",
    [
        [jb.Elman(4), jb.Elman(3, jax.nn.relu, bias=False), jb.Elman(2, jax.nn.sigmoid)],
        [jb.Dense(5, jnp.tanh), jb.GRU(4), jb.Dropout(0.5), jb.LSTM(3), jb.Dense(2, bias=False)],
        [jb.LearnedState(jb.LSTM(3, bias=False)), jb.GRU(2, bias=False)],
    ],
)
def test_onnxruntime_gives_our_outputs_and_states(tmp_path, layers):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = jb.Network(*layers)
    params = random_params(model, 3, dtype=np.float32)
    graph = jb.interop.to_onnx(model, params, tmp_path / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert not {"Loop", "Scan"} & {node.op_type for node in graph.graph.node}
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    for i, start in enumerate(jax.tree.leaves(model.initial_state(params, 1))):
        assert json.loads(stored[f"state_{i}"]) == start[0].tolist()
    for rows, steps in [(1, 1), (3, 7)]:
        leaves, tree = jax.tree.flatten(model.initial_state(params, rows))
        start = {f"state_{i}": normal(i, *x.shape).astype("f4") for i, x in enumerate(leaves)}
        inputs = normal(9, rows, steps, 3).astype("f4")
        ours = model.apply(params, inputs, tree.unflatten(start.values()))
        assert_close(session.run(None, {"inputs": inputs, **start}), jax.tree.leaves(ours), 1e-5)


@pytest.mark.parametrize(
    ("layer", "name"), [(jb.Leaky(2), "Leaky"), (jb.Elman(2, jnp.sin), "sin"), (jb.Last(), "Last")]
)
def test_onnx_refuses_by_name(layer, name):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match=f"not {name}"):
        jb.interop.to_onnx(jb.Network(layer), random_params(jb.Network(layer), 1))

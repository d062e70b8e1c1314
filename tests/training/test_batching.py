"""`pad` and `windows`."""

import numpy as np
import pytest
from helpers import assert_equal, normal

import jax_bptt as jb


def test_pad():
    batch = jb.pad([normal(0, 2, 3), [], normal(1, 4, 3)], [[1, 2], [], [3, 4, 5, 6]])
    assert batch.lengths.tolist() == [2, 0, 4]
    assert batch.targets.tolist() == [[1, 2, 0, 0], [0] * 4, [3, 4, 5, 6]]
    assert_equal(batch.inputs[0], np.vstack([normal(0, 2, 3), np.zeros((2, 3))]))
    assert jb.pad([np.ones((2, 1)), np.ones((3, 1))], np.eye(2)).targets.shape == (2, 2)
    with pytest.raises(ValueError, match=r"inputs\[1\] has 3 steps"):
        jb.pad([np.ones((2, 1)), np.ones((3, 1))], [np.ones(2), np.ones(4)])
    with pytest.raises(ValueError, match=r"inputs\[1\] has shape \(3, 1\)"):
        jb.pad([np.ones((2, 2)), np.ones((3, 1))])
    with pytest.raises(ValueError, match="2 input sequences, but 1 targets"):
        jb.pad([np.ones((2, 1)), np.ones((3, 1))], [0])


@pytest.mark.parametrize(("length", "warmup"), [(1, 0), (4, 0), (4, 3), (3, 10), (50, 2)])
def test_windows_count_every_target_once(length, warmup):
    batch = jb.windows(np.arange(11.0)[:, None], np.arange(11), length, warmup)
    assert batch.targets[batch.weights > 0].tolist() == list(range(warmup, 11))
    assert_equal(batch.inputs[..., 0], batch.targets)

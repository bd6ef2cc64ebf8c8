"""A sum over coordinates is unrolled in versions of the loop around it, and gives the same."""

import numpy as np
from oracle import behaves_alike, rand

import qiln


def thinned(points, others):
    kept, count = np.zeros(len(points), np.int64), 0
    for i in range(len(points)):
        for j in range(count):
            far = 0.0
            for k in range(points.shape[1]):
                far += (points[i, k] - others[kept[j], k]) ** 2
            if far < 0.3:
                break
        else:
            kept[count], count = i, count + 1
    return kept


def test_each_width_gives_the_same():
    calls = ((rand(12, d), rand(12, d)) for d in (2, 0, 3, 4))
    compiled = behaves_alike(thinned, *calls, (rand(9, 3), rand(9, 2)), (rand(9, 2), rand(9, 3)))
    assert "versions for rows of 2 and 3" in compiled.explain()


def test_a_nest_that_lanes_can_take_gets_no_versions():
    @qiln.jit
    def distances(points, out):
        for i in range(len(points)):
            for j in range(len(points)):
                far = 0.0
                for k in range(points.shape[1]):
                    far += abs(points[i, k] - points[j, k])
                out[i, j] = far

    distances(rand(5, 3), np.zeros((5, 5)))
    assert "versions for rows" not in distances.explain()

"""A `frozen` class behaves as a frozen dataclass does."""

import dataclasses
from functools import partial
from typing import ClassVar

import pytest

from qiln.ir import frozen

STOCK = partial(dataclasses.dataclass, frozen=True)


@pytest.mark.parametrize(("first", "second"), [(frozen, frozen), (frozen, STOCK), (STOCK, frozen)])
def test_frozen_classes_mix_with_dataclasses(first, second):
    @first
    class Base:
        shared: ClassVar[int] = 0
        x: int

    @second
    class Point(Base):
        y: int = 2

    @second(eq=False)
    class Other(Point):
        z: int = 3

    point = Point(1)
    assert point == Point(y=2, x=1) != Point(1, 3) and point != Base(1) and point != Other(1)
    assert hash(point) == hash(Point(1, 2)) and Other(1, z=4) == Other(1, z=5)
    assert repr(point).endswith("Point(x=1, y=2)") and Point.__match_args__ == ("x", "y")
    assert dataclasses.replace(point, y=5) == Point(1, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 3
    for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"shared": 1})]:
        with pytest.raises(TypeError):
            Point(*args, **kwargs)

"""Counting the numbers that leave PyTorch, by any door."""

import contextlib
from unittest import mock

import torch

DOORS = "numpy", "tolist", "item", "__array__", "__bool__", "__float__", "__int__", "__dlpack__"


@contextlib.contextmanager
def numbers_leaving():
    """Yields a list whose one entry is the count so far."""
    count = [0]

    def counting(door):
        def call(tensor, *args, **kwargs):
            count[0] += tensor.numel()
            return door(tensor, *args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in DOORS:
            door = counting(getattr(torch.Tensor, name))
            stack.enter_context(mock.patch.object(torch.Tensor, name, door))
        yield count

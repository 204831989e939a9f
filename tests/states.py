"""Comparing two fits that differ by rounding."""

import re

import torch

NUMBER = re.compile(rb"-?\d+\.\d+(?:e-?\d+)?")


def comparable(state):
    """A state_dict's settings are text with fitted numbers in it, which this sets apart."""
    if isinstance(state, list | tuple):
        return list(map(comparable, state))
    text = state["_extra_state"].cpu().numpy().tobytes()
    numbers = torch.tensor(list(map(float, NUMBER.findall(text))))
    return dict(state, _extra_state=(list(NUMBER.sub(b"", text)), numbers))

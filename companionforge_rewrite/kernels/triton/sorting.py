"""Grouping rows in sorted order, by torch's sorts."""

import torch
from torch import Tensor

from companionforge_rewrite.kernels.backend import MISSING, Groups, Triple
from companionforge_rewrite.kernels.triton.launching import kept

_MAX_VOLUME = 2**63


def sort_by_label(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ordered, members = labels.sort(stable=True)
    return members, torch.searchsorted(ordered, torch.arange(count + 1, device=labels.device))


def sorted_groups(digits: Tensor, columns: Triple | None) -> tuple[Tensor, Groups]:
    digits, members = digits.long(), torch.arange(len(digits), device=digits.device)
    is_start = digits.new_ones(len(digits) + 1, dtype=torch.bool)
    if len(digits):
        for keys in _packed(digits, columns or tuple(range(digits.shape[1]))):
            members = members[keys[members].argsort(stable=True)]
        ordered = digits[members]
        is_start[1:-1] = (ordered[1:] != ordered[:-1]).any(1)
    starts = kept(is_start)
    return digits[members[starts[:-1]]], Groups(members, starts)


def _packed(digits: Tensor, columns: Triple) -> list[Tensor]:
    """As few keys as hold the columns, the fastest first. One is enough for any usual grid."""
    limits = torch.stack(digits.aminmax(dim=0), 1).tolist() if columns else []
    keys: list[Tensor] = []
    volume = _MAX_VOLUME
    for column in reversed(columns):
        least, greatest = limits[column]
        span = greatest - least + 1
        if volume * span < _MAX_VOLUME:
            keys[-1] = keys[-1] + (digits[:, column] - least) * volume
            volume *= span
        else:
            keys.append(digits[:, column] - (least if span < _MAX_VOLUME else 0))
            volume = span
    return keys


def number_members(groups: Groups, labels: Tensor) -> None:
    numbers = torch.repeat_interleave(groups.starts.diff(), output_size=len(groups.members))
    labels.fill_(MISSING).scatter_reduce_(0, groups.members, numbers, "amax")

"""The running sums from which a gradient is made."""

import torch
from torch import Tensor

from ...problem import Task, sum_dtype
from .cloud import Cloud
from .terms import cast


class Pulls:
    """For each pooled row, `sum over j of fall_ij * (z_j - z_i)`, kept as `total - fall_sums * z_i`.

    So a tile's product goes straight into `total`, and `z_i` costs one pass at the end.
    """

    def __init__(self, task: Task, cloud: Cloud, gradient: Tensor, dtype: torch.dtype) -> None:
        self.task, self.cloud, self.gradient = task, cloud, gradient
        shape = (len(gradient), sum(task.sizes), task.features)
        in_place = gradient.shape == shape and gradient.dtype == dtype
        self.total = gradient.zero_() if in_place else gradient.new_zeros(shape, dtype=dtype)
        self.fall_sums: Tensor | None = None

    def add_falls(self, rows: slice, sums: Tensor) -> None:
        if self.fall_sums is None and sums.shape[1] == self.total.shape[1]:
            self.fall_sums = sums
            return
        if self.fall_sums is None:
            self.fall_sums = torch.zeros_like(self.total[..., :1], dtype=sum_dtype(sums.device))
        self.fall_sums[:, rows].add_(sums)

    def store(self, factor: Tensor | float) -> None:
        """Fill the gradient with `factor` times the pulls of the swept rows of the sides that want one."""
        task, total, gradient = self.task, self.total, self.gradient
        if self.fall_sums is not None:
            total.addcmul_(self.fall_sums.to(total.dtype), self.cloud.centred, value=-1)
        total *= cast(factor, total.dtype)
        if gradient.shape != total.shape:
            n, x_rows, y_rows = task.sizes[0], task.rows[0] * task.gradient[0], task.rows[1] * task.gradient[1]
            gradient[:, :x_rows], gradient[:, x_rows:] = total[:, :x_rows], total[:, n : n + y_rows]
        elif gradient is not total:
            gradient.copy_(total)

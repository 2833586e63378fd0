"""The scheduler's decisions, read from its dumps. No kernel is compiled, and no GPU is needed."""

import textwrap

import pytest
import torch
from torch.nn import functional as F

import add2
from support import recording_everything, warm_up


def dumps(function, *shapes):
    """The graph and the schedule of each subgraph that a call plans."""
    inputs = [torch.ones(shape) for shape in shapes]
    with recording_everything():
        return add2._C.fuse_log(lambda: add2.fuse(function)(*inputs)).schedules


def schedules(function, *shapes):
    return [schedule.splitlines() for _, schedule in dumps(function, *shapes)]


def test_views_are_layouts_and_not_nodes():
    ((graph, schedule),) = dumps(lambda x: (x[:, 4:] * 2).half(), (8, 16))
    assert graph == textwrap.dedent("""\
        n0 = memory
        n1 = Mul(n0[8, 12 : 16, 1] + 4, number) -> Float[8, 12]
        n2 = copy(n1[8, 12]) -> Half[8, 12]
    """)
    assert schedule == "pointwise: n0[8, 12 : 16, 1] + 4 -> n2[8, 12]\n"


def test_a_view_of_a_result_is_pushed_through_to_the_loads():
    assert schedules(lambda x, y: (x + y).T[1:] * 2, (4, 6), 6) == [
        ["pointwise: n0[5, 4 : 1, 6] + 1, n1[5, 4 : 1, 0] + 1 -> n3[5, 4 : 1, 5]"]
    ]


def test_results_that_share_a_step_share_a_kernel():
    def function(x):
        y = x * 2
        return y + 1, y - 1

    assert schedules(function, 8) == [["pointwise: n0[8] -> n2[8], n3[8]"]]


def test_results_that_share_nothing_do_not():
    assert len(schedules(lambda x, y: (x * 2 + 1, y * 2 + 1), 8, 8)) == 2


def test_a_concatenation_is_cut_in_parts_and_equal_parts_share_a_kernel():
    ((equal,),) = schedules(lambda x: torch.cat((-x[:, 4:], x[:, :4]), 1) * 2, (3, 8))
    assert equal.endswith("-> n3[3, 4 : 8, 1], n3[3, 4 : 8, 1] + 4")
    (unequal,) = schedules(lambda x: torch.cat((-x[:, 5:], x[:, :5]), 1) * 2, (3, 8))
    assert len(unequal) == 2


def test_writes_through_the_slices_of_a_new_tensor_share_a_kernel():
    def function(x):
        out = torch.empty_like(x)
        out[:, ::2] = x[:, 1::2] * 2
        out[:, 1::2] = x[:, ::2] * 3
        return out

    assert [len(kernels) for kernels in schedules(function, (4, 8))] == [1]


def test_a_softmax_is_stored_before_one_column_is_used_and_a_sum_is_not():
    assert schedules(lambda x: x.softmax(-1)[:, 1] + 1, (4, 16))[0][0].startswith("first")
    assert schedules(lambda x: x.sum(-1) + 1, (4, 16))[0][0].startswith("rows")


def test_a_costly_step_is_stored_before_it_is_broadcast_and_a_cheap_one_is_not():
    assert schedules(lambda x, y: x * y.exp(), (4, 8), 8)[0] == ["first n1"]
    assert schedules(lambda x, y: x * -y, (4, 8), 8)[0][0].startswith("pointwise")


def test_a_norm_shares_its_kernel_with_the_work_around_it():
    def function(x, y, w):
        return F.layer_norm(x + y, w.shape, w) * y

    ((kernel,),) = schedules(function, (4, 32), (4, 32), 32)
    assert kernel.startswith("rows: n0[4, 32], n1[4, 32], ")


def test_a_result_for_each_row_widens_its_kernel_to_the_rows():
    ((kernel,),) = schedules(lambda x: (x * x).sum(-1), (4, 32))
    assert kernel.startswith("rows: n0[4, 32] -> ") and kernel.endswith("[4, 32 : 1, 0]")


def test_a_kernel_never_loads_what_it_overwrites_elsewhere():
    def function(x):
        x[1:] = x[:-1] * 2 + 1

    planned = schedules(function, 8)
    assert planned[0] == ["overlaps"] and planned[1][0].startswith("pointwise: n0[7] -> n2")


def test_a_step_can_be_stored_once_the_write_that_it_followed_has_been_made():
    def function(x, rows):
        y = (x @ x).add_(1)
        doubled = y * 2
        costly = doubled.exp()
        x @ x  # torch's own operator, before which the write is made.
        return costly * rows

    planned = schedules(function, (8, 8), (4, 8, 8))
    assert ["torch"] not in planned and planned[-1] == ["first n1"]


def test_a_kernel_is_split_before_it_has_too_many_operands():
    planned = schedules(lambda *all: sum(all[1:], all[0]), *[8] * 30)
    assert planned[0][0].startswith("first") and len(planned) == 3


@pytest.mark.parametrize(
    ("term", "most_inputs"),
    [(lambda y: ((y * 2 + 1) * 3 + 1) * 4, 4), (lambda y: y.softmax(-1).T, 6)],
    ids=["too long for one kernel", "in need of its own kernel"],
)
def test_a_long_sum_keeps_few_of_its_terms_at_once(term, most_inputs):
    def function(x, y):
        for i in range(60):
            x = x + term(y + i)
        return x

    kernels = [line for x in schedules(function, (32, 32), (32, 32)) for line in x if "->" in line]
    assert kernels and max(line.split("->")[0].count("[") for line in kernels) <= most_inputs


@pytest.mark.parametrize(
    ("view", "is_planned"),
    [
        (lambda x: x[:32], False),
        (lambda x: x[:16], True),
        (lambda x: x[1:33], True),
        (lambda x: x[::2], True),
        (lambda x: x[:32].double(), True),
    ],
)
def test_a_plan_serves_other_addresses_and_numbers_but_no_other_layout(view, is_planned, device):
    def function(x, number):
        return x * number + x

    fused, first, second = add2.fuse(function), *(torch.randn(64, device=device) for _ in range(2))
    if device == "cpu" and (first.data_ptr() - second.data_ptr()) % 256:
        second = first.normal_()  # The key has an address's alignment, which varies on the CPU.
    with recording_everything(inexact=False):
        warm_up(lambda: fused(first[:32], 2))
        before = add2._C.fuse_plans_made()
        assert torch.equal(fused(view(second), 3), function(view(second), 3))
        assert (add2._C.fuse_plans_made() > before) == is_planned

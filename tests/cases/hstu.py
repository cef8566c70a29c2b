import torch
from operators import Case

LENGTHS = (5, 0, 9)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def rows(count, grad=False):
    return [torch.randn(sum(LENGTHS), 2, 8).requires_grad_(grad) for _ in range(count)]


def lengths():
    return ints(0, 5, 5, 14), ints(0, 5, 5, 14), ints(4, 0, 9), ints(4, 0, 9), 9, 9, -1


def mask():
    return ints(1, 0, 2), ints(2, 0, 3), 2, -1, 0, 0.3


def bias(grad=False):
    return torch.randn(3, 1, 9, 9).requires_grad_(grad)


def intervals():
    return torch.randint(9, (1, 3, 14), dtype=torch.int32)


def paged():
    paging = torch.randn(4, 2, 4, 2, 8), ints(0, 1, 1, 3), ints(2, 0, 3), ints(2, 0, 2)
    return *rows(3), *lengths(), *mask(), None, None, *paging


def backward_80():
    return *rows(4), *lengths(), None, None, None, *mask(), bias(), True, intervals()


def backward_90():
    grad, q, k, v = rows(4)
    return grad, None, q, None, k, None, v, *lengths(), None, None, None, *mask()


def case(name, arguments, label="", **options):
    return Case(f"hstu_varlen_{name}", arguments, label=label, peer=(), tolerance=1e-4, **options)


CASES = [
    case("fwd_80", paged, "paged", any_strides=False),
    case("fwd_80", lambda: (*rows(3, grad=True), *lengths(), *mask(), bias(grad=True), intervals())),
    case("fwd_90", lambda: (*rows(3, grad=True), *lengths(), *mask())),
    case("bwd_80", backward_80),
    case("bwd_90", backward_90),
]

import torch

from fedsap_app.common.tensors import REMEMBERED, remembered
from fedsap_app.prototypes.bank import Bank


def test_a_result_is_reused_only_for_equal_arguments_and_only_for_a_while():
    calls = []
    noted = remembered(lambda *arguments: calls.append(arguments) or len(calls))
    zeros, changed = torch.zeros(2, 2), Bank.empty(2, 2)
    changed.prototypes[1, 1] = 1e-30
    kinds = [zeros, zeros.flatten(), zeros.int(), Bank.empty(2, 2), changed, None, (None,)]
    assert [noted(each) for each in kinds] == [1, 2, 3, 4, 5, 6, 7]
    assert (noted(zeros.clone()), noted(Bank.empty(2, 2)), noted(zeros, 0.5)) == (1, 4, 8)
    for number in range(REMEMBERED):
        noted(number)
    assert noted(zeros) == 9 + REMEMBERED

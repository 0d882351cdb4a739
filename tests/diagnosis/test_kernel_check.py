"""The doctor's comparison of kernels with references passes real kernels and fails broken ones."""

import math

import pytest

from lsaccel.diagnosis.findings import Status
from lsaccel.diagnosis.kernel_check import check_kernels
from lsaccel.diagnosis.with_torch import runner
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.catalogue import samples_for
from tests.support.op_inputs import REFERENCE


class Damaged(ReferenceBackend):
    def __init__(self, entry, damage):
        super().__init__()
        self.entry, self.damage = entry, damage

    def execute(self, call, args, outputs):
        super().execute(call, args, outputs)
        if call.kernel.entry == self.entry:
            self.damage(outputs[0])


def test_the_real_kernels_pass(kernel_backend):
    findings = list(check_kernels(runner(kernel_backend), runner(REFERENCE)))
    assert [finding[:2] for finding in findings] == [
        (Status.OK, name) for name in samples_for(kernel_backend.device)
    ], findings


def problems_after(damage):
    findings = check_kernels(runner(Damaged("layer_norm_backward", damage)), runner(REFERENCE))
    return [finding.subject for finding in findings if finding.status is Status.PROBLEM]


@pytest.mark.parametrize("damage", [lambda out: out.mul_(1.001), lambda out: out[-1, -1:].fill_(math.nan)])
def test_a_wrong_kernel_is_named_in_every_sample_that_runs_it(damage):
    assert problems_after(damage) == ["layer norm", "T5 layers"]


def test_a_failing_kernel_is_named_and_ends_the_check():
    assert problems_after(lambda out: 1 / 0) == ["layer norm"]

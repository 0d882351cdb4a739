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


@pytest.mark.parametrize(
    "damage", [lambda out: out.mul_(1.001), lambda out: out[-1, -1:].fill_(math.nan), lambda out: 1 / 0]
)
def test_a_wrong_or_failing_kernel_is_named(damage):
    findings = check_kernels(runner(Damaged("layer_norm_backward", damage)), runner(REFERENCE))
    assert [finding.subject for finding in findings if finding.status is Status.PROBLEM] == ["layer norm"]

"""FusedAdam on FSDP2's shards, against torch's AdamW on the whole model."""

from tests.support.fairseq_runs import run_python

SCRIPT = """
import copy, pytest, torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from lsaccel.errors import UserError
from lsaccel.optim import FusedAdam, FusedMuon

torch.distributed.init_process_group("gloo")
rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (3,))
torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))  # the last rank has none of the last layer
model = copy.deepcopy(whole)
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
settings = {"lr": 0.1, "eps": 0.01, "weight_decay": 0.2}
make = lambda: FusedAdam(model.parameters(), **settings, decoupled_weight_decay=True)
fused, stock = make(), torch.optim.AdamW(whole.parameters(), **settings)
for step, batch in enumerate(torch.randn(5, 3, 4, 5)):
    fused.zero_grad()
    (model(batch[rank]).square().mean() * 64).backward()
    fused.grad_scale, fused.found_inf = torch.tensor(64.0), torch.tensor(0.0)
    if step == 1 and rank == 1:
        model[0].weight.grad.to_local()[0, 0] = torch.inf
    norm = fused.clip_next_step(0.2, "cpu")
    fused.step()
    if step == 1:
        assert not norm.isfinite()
        continue
    stock.zero_grad()
    whole(batch).square().mean().backward()
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(whole.parameters(), 0.2))
    stock.step()
    if step == 2:
        full = StateDictOptions(full_state_dict=True)
        saved = get_optimizer_state_dict(model, fused, options=full)
        torch.testing.assert_close(saved["state"], get_optimizer_state_dict(whole, stock)["state"])
        fused.zero_grad()
        set_optimizer_state_dict(model, fused := make(), saved, options=full)
torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(whole.parameters()))
with pytest.raises(UserError, match="FusedMuon needs whole matrices"):
    FusedMuon(model).step()
torch.distributed.destroy_process_group()
print("the same")
"""


def test_three_ranks_clip_skip_and_resume_as_one_does():
    assert all("the same" in rank.stdout for rank in run_python(SCRIPT, ranks=3).ranks)

"""Two CPU ranks under DistributedDataParallel get the gradients of one rank on the whole batch."""

import copy
import datetime
import gc
import multiprocessing

import torch
import transformers
from support.deepspeed_layers import make_layer
from support.torch_tensors import assert_tensors_close

from rawkernels.model.torch import patch


class BothKinds(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=20, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
        )
        self.bert, self.layer = (
            patch(transformers.BertModel(config, add_pooling_layer=False)),
            make_layer("cpu"),
        )

    def forward(self, ids):
        return self.layer(self.bert(ids, ids != 0).last_hidden_state, ids != 0)[:, 0].square().mean()


def gradients(model, ids):
    for _ in range(2):  # the second step runs on rebuilt buckets
        model.zero_grad()
        model(ids).backward()
    return {name.removeprefix("module."): p.grad for name, p in model.named_parameters()}


def run_rank(rank, model, ids, folder):
    timeout = datetime.timedelta(minutes=3)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    try:
        found = gradients(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), ids.chunk(2)[rank])
        torch.save(found, folder / f"{rank}.pt")
    finally:
        # A wrapper that outlives the group ends it while holding the GIL, for which its threads may wait.
        gc.collect()
        torch.distributed.destroy_process_group()


def test_two_ranks_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_BACKEND", "numpy")
    torch.manual_seed(0)
    model, ids = BothKinds().eval(), torch.randint(1, 20, (4, 6))
    ids[1, 2:] = ids[2, 4:] = 0
    other = multiprocessing.get_context("spawn").Process(
        target=run_rank, args=(1, model, ids, tmp_path), daemon=True
    )
    other.start()
    run_rank(0, model, ids, tmp_path)
    other.join()
    expected = gradients(model, ids)
    for rank in range(2):
        assert_tensors_close(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-4, floor=1e-4)

"""`last="even"` in a group that has only NCCL, as a bare `init_process_group()` makes on GPUs."""

import pytest
from ranks.launch import on_ranks
from support import optional

import dataworkers as dw

torch = optional("torch")


def steps_of(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    corpus = dw.Shards([40, 10], range)
    return dw.Loader(corpus, 10, shard="auto", last="even", splits=2, device="cuda").with_info()


@on_ranks(2, backend="nccl")
def test_ranks_end_together_without_waiting_for_the_gpu(rank):
    """NCCL connects only at its first collective, so the ranks can share one GPU here."""
    steps, work_end = steps_of(rank), torch.cuda.Event()
    counts = [int(next(steps)[1].mask.sum())]
    matrix = torch.eye(8192, device="cuda")
    for _ in range(50):
        matrix @ matrix
    work_end.record()
    counts.append(int(next(steps)[1].mask.sum()))
    assert not work_end.query()
    counts += [int(info.mask.sum()) for _, info in steps]
    assert counts == [[10] * 4, [10, 0, 0, 0]][rank], counts


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_ranks(2, backend="nccl")
def test_votes_and_the_models_collectives_do_not_disturb_each_other(rank):
    totals = []
    for _, info in steps_of(rank):
        totals.append(torch.tensor(int(info.mask.sum()), device="cuda"))
        torch.distributed.all_reduce(totals[-1])
    assert torch.stack(totals).tolist() == [20, 10, 10, 10]

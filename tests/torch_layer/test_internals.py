"""What dataworkers/torch/internals.py assumes of torch. A failure means that torch has changed."""

import ast
import inspect
import pickle

from support import installed, optional, run_script


def test_get_worker_info_only_returns_one_global():
    worker = optional("torch.utils.data._utils.worker")
    (function,) = [
        node
        for node in ast.parse(inspect.getsource(worker)).body
        if getattr(node, "name", None) == "get_worker_info"
    ]
    assert [ast.unparse(line) for line in function.body[1:]] == ["return _worker_info"]
    assert worker.get_worker_info is optional("torch.utils.data").get_worker_info


def test_the_rules_of_default_collate_are_in_one_map(monkeypatch):
    collate = optional("torch.utils.data._utils.collate")
    internals = optional("dataworkers.torch.internals")
    assert internals.is_stock_collate(collate.default_collate)
    monkeypatch.setitem(collate.default_collate_fn_map, int, lambda batch, **_: "changed")
    assert collate.default_collate([1]) == "changed"
    assert not internals.is_stock_collate(collate.default_collate)


def test_pin_memory_takes_a_whole_batch():
    batch = {"names": ["a"], "count": 1}
    assert optional("dataworkers.torch.internals").pin_memory(batch) == batch


def test_torch_is_patched_only_once_a_loader_has_threads():
    installed("torch")
    done = run_script("""
        from torch.utils.data import get_worker_info
        code = get_worker_info.__code__
        from dataworkers.torch import DataLoader
        for count in (0, 1):
            list(DataLoader([1], num_workers=count, backend="thread"))
            print(get_worker_info.__code__ is code)
    """)
    assert done.stdout.split() == ["True", "False"]


def test_a_worker_is_seeded_by_three_calls():
    source = inspect.getsource(optional("torch.utils.data._utils.worker")._worker_loop)
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    texts = {ast.unparse(call) for call in calls}
    seeding = {text for text in texts if text.split("(")[0].endswith((".seed", "manual_seed"))}
    for_data_pipes = {text for text in seeding if text.startswith("shared_rng")}
    expected = {"random.seed(seed)", "torch.manual_seed(seed)", "np.random.seed(np_seed)"}
    assert seeding - for_data_pipes == expected
    assert "_generate_state(base_seed, worker_id)" in texts


def test_a_tensor_with_attributes_is_pickled_around_a_plain_one():
    torch, wire = optional("torch"), optional("dataworkers.executors.wire")
    tensor = torch.rand(2**16).bfloat16()
    tensor.unit = "m"
    pickled, buffers = wire.dumps(tensor)
    assert [len(buffer) for buffer in buffers] == [2**17]
    copy = pickle.loads(pickled, buffers=buffers)
    assert (copy.unit, copy.dtype, copy.tolist()) == ("m", tensor.dtype, tensor.tolist())


def test_collate_hands_every_nested_tensor_to_our_rule():
    torch, internals = optional("torch"), optional("dataworkers.torch.internals")
    samples = [{"pair": [torch.ones(1), "a"]}] * 3
    assert internals.collate_with(samples, len) == {"pair": [3, ("a",) * 3]}

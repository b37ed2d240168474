"""`with vlmtune.doctor():`"""

import gc
import inspect
import sys
import weakref

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vlmtune.diagnosis.evidence import hooks, lookups
from vlmtune.diagnosis.session import doctor


def line_of(function, text):
    rows, first = inspect.getsourcelines(function)
    return first + next(number for number, row in enumerate(rows) if text in row)


def overwrite_saved_output():
    y = torch.ones(3, requires_grad=True).sigmoid()
    y *= 2
    y.sum().backward()


def test_prints_the_report_and_raises_the_error(capsys):
    with pytest.raises(RuntimeError, match="inplace operation"), doctor() as watch:
        overwrite_saved_output()
    assert watch.report.kind == "inplace-saved"
    assert (watch.report.culprit.file, watch.report.culprit.line) == (
        __file__,
        line_of(overwrite_saved_output, "*="),
    )
    assert capsys.readouterr().err.strip() == str(watch.report)


def test_quiet_and_nested(capsys):
    with doctor() as outer:
        with pytest.raises(RuntimeError), doctor(quiet=True) as inner:
            overwrite_saved_output()
        torch.ones(2).sum()
    assert inner.report.kind == "inplace-saved"
    assert outer.report is None
    assert capsys.readouterr().err == ""


def test_an_unknown_error_is_passed_on():
    with pytest.raises(ValueError, match="Invalid learning rate"), doctor(quiet=True) as watch:
        torch.optim.SGD(nn.Linear(3, 3).parameters(), lr=-1)
    assert (watch.report.kind, watch.report.culprit) == ("unknown", None)


def test_an_unrelated_error_after_a_nan_stays_unknown():
    with pytest.raises(KeyError), doctor(quiet=True) as watch:
        (torch.zeros(1, requires_grad=True) / 0).sum().backward()
        raise KeyError("labels")
    assert watch.report.kind == "unknown"
    assert any("not finite" in line.note for line in watch.report.related)


def test_a_model_and_data_from_before_the_block():
    model, ids = nn.Sequential(nn.Embedding(5, 2)), torch.tensor([1, 7])
    with pytest.raises(IndexError), doctor(quiet=True) as watch:
        model(ids)
    assert "Index 7" in watch.report.cause and "Sequential.0.weight has 5" in watch.report.cause
    assert "out of the doctor's sight" in watch.report.cause


def test_leaves_nothing_behind():
    def state():
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        module_hooks = (
            dict(nn.modules.module._global_forward_hooks),
            dict(nn.modules.module._global_forward_pre_hooks),
        )
        methods = (
            torch.inference_mode.__enter__,
            nn.Module.__init__,
            nn.Module.load_state_dict,
            torch.optim.Optimizer.__init__,
        )
        threads = torch.autograd.is_multithreading_enabled()
        return modes, module_hooks, threads, methods, len(sys.meta_path)

    before = state()
    with pytest.raises(KeyboardInterrupt), doctor() as watch:
        assert state() != before
        raise KeyboardInterrupt
    assert state() == before
    assert watch.report is None


def test_keeps_no_tensor_alive():
    with doctor():
        model = nn.Linear(2, 2)
        out = model(torch.ones(2)).exp()
        out.sum().backward()
        references = [weakref.ref(out), weakref.ref(model), weakref.ref(model.weight)]
        del out, model
        assert [reference() for reference in references] == [None] * 3


def test_a_fault_in_the_doctor_does_not_reach_the_program(monkeypatch):
    monkeypatch.setattr(hooks.operations, "after", None)
    monkeypatch.setattr(hooks.calls, "after_call", None)
    with pytest.raises(RuntimeError, match="inplace operation"), doctor(quiet=True):
        faults = doctor._outermost.watcher.faults
        overwrite_saved_output()
    assert any("in __torch_dispatch__" in fault for fault in faults)
    assert any("in safely" in fault for fault in faults)


def test_off_the_cpu_an_index_is_refused_before_the_kernel(monkeypatch):
    monkeypatch.setattr(hooks, "checks_indices_itself", lambda tensor: False)
    with pytest.raises(IndexError, match="before the kernel ran"), doctor(quiet=True) as watch:
        assert nn.functional.cross_entropy(torch.ones(2, 3), torch.tensor([2, -100])).isfinite()
        nn.Embedding(5, 2)(torch.arange(6))
    assert watch.report.kind == "index-range"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_bad_index_leaves_cuda_usable():
    with pytest.raises(IndexError), doctor(quiet=True) as watch:
        nn.Embedding(5, 2).cuda()(torch.arange(6).cuda())
    assert watch.report.kind == "index-range"
    assert torch.ones(2, device="cuda").sum().item() == 2


aten = torch.ops.aten
TABLE = torch.ones(4, 3)
LOOKUPS = {
    "embedding": lambda i: (TABLE, i),
    "index_select": lambda i: (TABLE, 1, i),
    "gather": lambda i: (TABLE, 0, i[:, None]),
    "index_fill": lambda i: (TABLE, -1, i, 0.0),
    "index": lambda i: (TABLE, [None, i]),
    "take": lambda i: (TABLE, i),
    "one_hot": lambda i: (i, 3),
    "nll_loss_forward": lambda i: (torch.ones(len(i), 3), i, None, 1, -2),
}


@given(
    st.sampled_from(sorted(LOOKUPS)),
    st.lists(st.integers(-14, 14) | st.integers(-2, 3), min_size=1, max_size=3),
)
def test_refuses_exactly_the_indices_that_the_cpu_kernels_refuse(name, indices):
    args = LOOKUPS[name](torch.tensor(indices))
    try:
        getattr(aten, name)(*args)
        refused = False
    except (IndexError, RuntimeError):
        refused = True
    assert (lookups.find_bad_index(name, args) is not None) == refused


@pytest.mark.parametrize(
    ("warm_up", "steps", "objects"),
    # The doctor's rings of recent events take 2,000 of these steps to fill, with 1,800 objects in all.
    [(300, 200, 1000), pytest.param(2000, 10_000, 2000, marks=pytest.mark.exhaustive)],
)
def test_memory_stays_flat(warm_up, steps, objects):
    model = nn.Embedding(9, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def peak_over(count):
        peak = 0
        for step in range(count):
            if step % 2000 == 0:  # so that both peaks hold as much uncollected garbage
                gc.collect()
            ids = torch.randint(9, (4,))[:3]
            loss = nn.CrossEntropyLoss()(model(ids), (ids == 1).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            if step >= count - 2000:  # the count is a sawtooth, whose top a sparser sample misses
                peak = max(peak, sys.getallocatedblocks())
        return peak, psutil.Process().memory_info().rss

    with doctor():
        early, late = peak_over(warm_up), peak_over(steps)
    assert late[0] - early[0] < objects
    assert late[1] - early[1] < 2 * 2**20  # bytes of the whole process

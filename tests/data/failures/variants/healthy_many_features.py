"""Uses many parts of torch, and prints every bit of the results."""
import copy
import functools
import pickle
import threading

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def show(name, function, *shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    out = function(*inputs)
    (out * torch.randn(out.shape)).sum().backward()
    print(name, out.tolist(), [x.grad.tolist() for x in inputs])


show("linear", F.linear, (2, 5, 33), (7, 33), (7,))
show("strided linear", lambda x, w, b: F.linear(x.transpose(0, 1), w, b), (2, 5, 33), (7, 33), (7,))
show("matmul", torch.matmul, (2, 3, 5, 33), (33, 7))
show("attention", F.scaled_dot_product_attention, *[(1, 2, 5, 8)] * 3)
show("reductions", lambda x: x.max() + x.median() + x.std() + x.norm() + x.logsumexp(0), (5, 7))
show("prod", lambda x: x.prod(1) + x.prod(), (5, 7))
show("cumprod", lambda x: x.cumprod(1), (5, 7))
show("matrices", lambda x: x.det() + x.inverse() + x.matrix_exp() + torch.linalg.svdvals(x) + x.cov(), (5, 5))
show("ranks", lambda x: x.quantile(0.3, 1) + x.cummax(1)[0].sum(1) + x.kthvalue(2)[0] + x.sort()[0][:, 1], (5, 7))
show("half", lambda x, w, b: F.linear(x.bfloat16().transpose(0, 1), w.bfloat16(), b.bfloat16()), (2, 5, 33), (7, 33), (7,))
show("einsum", lambda a, b: torch.einsum("bij,bjk->bik", a, b), (2, 5, 33), (2, 33, 3))
show("lstm", lambda x: nn.LSTM(4, 4)(x)[0], (5, 2, 4))
show("convolution", lambda x: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout())(x), (2, 2, 5, 5))
show("smoothing", lambda x: F.cross_entropy(x, torch.tensor([1, -100, 2]), label_smoothing=0.1), (3, 4))
show("complex", lambda x: torch.fft.rfft(x).conj().abs(), (8,))
show("script", torch.jit.trace(nn.Linear(4, 2), torch.ones(1, 4)), (3, 4))
show("compile", torch.compile(nn.Linear(4, 2), backend="eager"), (3, 4))
show("whole graph", torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True), (3,))
selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
show("selective", lambda a: checkpoint(lambda x: (x @ x).sin(), a, use_reentrant=False, context_fn=selective), (3, 3))
print(torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.randn(2, 3)).tolist())
table = nn.Embedding(9, 2, sparse=True)
table(torch.tensor([1, 4])).sum().backward()
torch.optim.SparseAdam(table.parameters()).step()
print(pickle.loads(pickle.dumps(copy.deepcopy(table))).weight.tolist(), torch.ones(2) == None)
with torch.device("meta"):
    print(nn.Linear(3, 3)(torch.ones(2, 3)))
thread = threading.Thread(target=lambda: print(table(torch.tensor([1])).tolist()))
thread.start()
thread.join()
torch.set_default_device("cpu")
print(nn.LazyLinear(2)(torch.ones(3)).tolist(), torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).size(0))

"""What stands in for stock layers and kernels, against those."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from tests.packing.kernels import flash
from vlmtune.checks.fake_tensors import LiveBytes
from vlmtune.packing import stock_attention, tower_attention, varlen
from vlmtune.packing.attention import packed_attention
from vlmtune.packing.mask import PackMask
from vlmtune.packing.tree import grow_tree
from vlmtune.tuning import lean_linear
from vlmtune.tuning.lean_gate import use_lean_gates
from vlmtune.tuning.lean_lora import use_lean_lora
from vlmtune.tuning.lean_norm import use_lean_norms

CPU = torch.device("cpu")


def in_float32(dtype):
    return dtype == torch.float32 and torch.backends.mkldnn.is_available()


def outcome(layer, inputs, autocast=False):
    inputs = inputs.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        output = layer(inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    return output, *torch.autograd.grad(output, [inputs, *trained], upstream)


@pytest.mark.parametrize("rows", [0, 1, 150])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_lean_linear_layer_gives_torchs_output_and_gradients(autocast, rows, monkeypatch):
    monkeypatch.setattr(lean_linear, "prefers_onednn", in_float32)
    stock, inputs = torch.nn.Linear(256, 300), torch.randn(2, rows, 256)
    lean = copy.deepcopy(stock)
    lean_linear.use_lean_linears(lean, CPU, torch.bfloat16 if autocast else torch.float32)
    assert "forward" in vars(lean)
    tolerance = {"atol": 0.1, "rtol": 2e-2} if autocast else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(outcome(lean, inputs, autocast), outcome(stock, inputs, autocast), **tolerance)


@pytest.mark.parametrize(
    ("name", "avx512", "expected"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_float32_leaves_mkl_only_where_that_lacks_avx512(name, avx512, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    assert lean_linear.prefers_onednn.__wrapped__(torch.float32) == (
        expected and torch.backends.mkldnn.is_available()
    )


class Residual(torch.nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "activation", "is_fused"),
    [
        (torch.nn.Sequential, ACT2FN["gelu_pytorch_tanh"], True),
        (torch.nn.Sequential, torch.nn.GELU(), True),
        (torch.nn.Sequential, torch.nn.GELU("tanh"), False),
        (Residual, torch.nn.GELU(), False),
    ],
)
def test_an_mlp_is_fused_only_if_that_gives_its_result(kind, activation, is_fused, monkeypatch):
    monkeypatch.setattr(lean_linear, "prefers_onednn", in_float32)
    mlp, inputs = (
        kind(torch.nn.Linear(256, 300), activation, torch.nn.Linear(300, 256)),
        torch.randn(2, 40, 256),
    )
    expected = mlp(inputs)
    lean_linear.use_lean_linears(mlp, CPU, torch.float32)
    torch.testing.assert_close(mlp(inputs), expected)
    assert mlp.forward.is_equal == is_fused


def test_attention_by_products_is_about_as_exact_as_sdpa_in_bfloat16():
    q, k, v = (torch.randn(2, 300, 3, 16).transpose(1, 2) + offset for offset in (0, 8, 0))
    expected, halves = sdpa(q, k, v).transpose(1, 2), [each.bfloat16() for each in (q, k, v)]
    found, stock = stock_attention._by_products(*halves, 0.25), sdpa(*halves).transpose(1, 2)
    assert (found - expected).norm() < 1.2 * (stock - expected).norm()
    assert found.is_contiguous()  # as transformers' own is, so a tower may take a view of it


def test_full_tuning_in_half_precision_keeps_no_second_copy_of_the_weights():
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    lean_linear.use_lean_linears(layers, CPU, torch.bfloat16)
    with LiveBytes() as live, torch.autocast("cpu", torch.bfloat16):
        output = layers(torch.randn(2, 256))
        assert output.requires_grad and live.now < 256 * 256 * 2


class Centred(LlamaRMSNorm):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(-1, keepdim=True))


Centred.__name__ = "CentredRMSNorm"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma3RMSNorm, Centred])
def test_a_norm_is_replaced_only_by_its_equal(kind, dtype):
    stock, inputs = kind(64), torch.randn(2, 9, 64)
    stock.weight.data.normal_()
    lean = copy.deepcopy(stock).to(dtype)
    use_lean_norms(lean)
    assert ("forward" in vars(lean)) == (kind is not Centred)
    for found, expected in zip(outcome(lean, inputs.to(dtype)), outcome(stock, inputs), strict=True):
        assert found.dtype == dtype
        assert (found - expected).norm() / expected.norm() < (1e-6 if dtype == torch.float32 else 1e-2)


class Clamped(LlamaMLP):
    def forward(self, inputs):
        return self.down_proj(self.act_fn(self.gate_proj(inputs).clamp(max=7)) * self.up_proj(inputs))


def kept_for_backward(work):
    with LiveBytes() as live:
        output = work()
        assert output.requires_grad
        return live.now


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("kind", [LlamaMLP, Clamped])
def test_a_gated_mlp_is_replaced_only_by_its_equal_that_keeps_less(kind, activation):
    stock = kind(LlamaConfig(hidden_size=32, intermediate_size=96, hidden_act=activation))
    lean, inputs = copy.deepcopy(stock), 20 * torch.randn(2, 9, 32)
    use_lean_gates(lean)
    torch.testing.assert_close(outcome(lean, inputs), outcome(stock, inputs))
    saved = kept_for_backward(lambda: stock(inputs)) - kept_for_backward(lambda: lean(inputs))
    assert saved == (2 * 9 * 96 * 4 if kind is LlamaMLP else 0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(("activation", "autocast"), [("silu", False), ("silu", True), ("gelu_new", True)])
def test_a_gated_mlp_with_lora_has_pefts_gradients_and_keeps_no_gated_values(activation, autocast, dropout):
    config = LoraConfig(r=2, target_modules=".*_proj", init_lora_weights=False, lora_dropout=dropout)
    mlp = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=960, hidden_act=activation))
    stock, inputs = inject_adapter_in_model(config, mlp), torch.randn(2, 9, 32)
    lean = copy.deepcopy(stock)
    use_lean_lora(lean)
    use_lean_gates(lean)
    outcomes = []
    for each in (lean, stock):
        torch.manual_seed(0)
        outcomes.append(outcome(each, inputs, autocast))
    for found, expected in zip(*outcomes, strict=True):
        assert (found - expected).norm() < (3e-2 if autocast else 1e-5) * expected.norm()
    if not dropout:
        assert kept_for_backward(lambda: lean(inputs)) < 2.5 * (2 * 9 * 960 * 4)


def test_attention_in_float32_keeps_its_inputs_in_their_own_precision():
    inputs = [torch.randn(1, 8, 50, 64).bfloat16().requires_grad_() for _ in range(3)]
    mask = PackMask(grow_tree([np.arange(50)], True), np.arange(50), in_float32=True)

    def attend():
        return packed_attention(None, *inputs, None, pack_mask=mask)[0].transpose(1, 2)

    assert kept_for_backward(attend) < 5.2 * inputs[0].nbytes
    exact = sdpa(*(each.float() for each in inputs), is_causal=True)
    gradients = (torch.autograd.grad(each.square().sum(), inputs) for each in (attend(), exact))
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).norm() < 1e-2 * expected.norm()


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from(["padded", "apart", "cpu", "kernel"])
)
def test_each_segment_of_a_tower_attends_as_if_alone(lengths, way):
    inputs = [torch.randn(1, 2, sum(lengths), 8, requires_grad=True) for _ in range(3)]
    bounds = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tower_attention, "LONGEST_PADDED", 9 if way == "padded" else 0)
        patch.setattr(varlen, "has_kernel", lambda *_: way == "kernel")
        patch.setattr(varlen, "varlen_attn", flash)
        options = {"cu_seq_lens_q": bounds, "max_length_q": max(lengths), "scaling": 0.3}
        name = tower_attention.SEGMENTED_ON_CPU if way == "cpu" else tower_attention.SEGMENTED
        found, _ = ALL_ATTENTION_FUNCTIONS[name](None, *inputs, **options)
    pieces = zip(*(each.split(lengths, 2) for each in inputs), strict=True)
    expected = torch.cat([sdpa(*each, scale=0.3) for each in pieces], 2).transpose(1, 2)
    results = [(each, *torch.autograd.grad(each.square().sum(), inputs)) for each in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def without_the_keys_gradient(q, k, *others, **options):
    return flash(q, k.detach() + 0 * k, *others, **options)


def refusing(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("kernel", [flash, without_the_keys_gradient, refusing])
def test_a_kernel_is_used_only_if_its_backward_is_right_too(kernel, monkeypatch, capsys):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with torch.inference_mode():
        assert varlen._proves_right.__wrapped__(CPU, torch.bfloat16, 4, 2, 16) == (kernel is flash)
    assert ("Using sdpa" in capsys.readouterr().err) == (kernel is not flash)


@pytest.mark.parametrize("name", [stock_attention.ON_CPU, stock_attention.REPEATED_HEADS])
@pytest.mark.parametrize("mask", [None, torch.eye(5, dtype=torch.bool).flip(0)[None, None]])
def test_sdpa_for_slow_kernels_equals_the_stock_one(name, mask):
    module = torch.nn.Module()
    module.is_causal, module.num_key_value_groups = True, 2
    inputs = (module, *(torch.randn(1, heads, 5, 8) for heads in (4, 2, 2)), mask)
    torch.testing.assert_close(ALL_ATTENTION_FUNCTIONS[name](*inputs), sdpa_attention_forward(*inputs))

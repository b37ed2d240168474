import copy

from transformers import LlamaConfig, LlamaForCausalLM


def build_teacher(tokenizer):
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        initializer_range=0.1,
        use_cache=False,
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def build_student(teacher, depth):
    config = copy.deepcopy(teacher.config)
    config.num_hidden_layers = depth
    student = LlamaForCausalLM(config)
    report = student.load_state_dict(teacher.state_dict(), strict=False)
    assert not report.missing_keys
    student.get_input_embeddings().requires_grad_(False)
    student.gradient_checkpointing_enable()
    return student.train()

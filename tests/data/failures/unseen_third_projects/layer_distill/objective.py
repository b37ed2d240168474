import torch


def top_k_distillation(student_logits, teacher_logits, attention_mask, k=8, temperature=2.0):
    floor = teacher_logits.topk(k, dim=-1).values[..., -1:]
    target = (teacher_logits / temperature).masked_fill(teacher_logits < floor, -torch.inf).softmax(dim=-1)
    guess = (student_logits / temperature).log_softmax(dim=-1)
    per_token = (torch.xlogy(target, target) - target * guess).sum(dim=-1)
    return per_token[attention_mask.bool()].mean() * temperature**2

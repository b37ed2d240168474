import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from network import build_student, build_teacher
from objective import top_k_distillation
from sentences import TEXTS, build_loader
from vocabulary import build_tokenizer

set_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
tokenizer = build_tokenizer(TEXTS)
teacher = build_teacher(tokenizer)
student = build_student(teacher, depth=2)
trainable = [p for p in student.parameters() if p.requires_grad]
matrices = torch.optim.AdamW([p for p in trainable if p.ndim > 1], lr=3e-3)
gains = torch.optim.SGD([p for p in trainable if p.ndim == 1], lr=1e-2, momentum=0.9)
student, matrices, gains, loader = accelerator.prepare(student, matrices, gains, build_loader(tokenizer))

for epoch in range(5):
    if epoch == 2:
        table = student.get_input_embeddings().requires_grad_(True)
        matrices.optimizer.add_param_group({"params": list(table.parameters()), "lr": 5e-4})
    total = 0.0
    for batch in loader:
        with accelerator.accumulate(student):
            with torch.no_grad():
                reference = teacher(**batch).logits
            loss = top_k_distillation(student(**batch).logits, reference, batch["attention_mask"])
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(student.parameters(), 1.0)
            for optimizer in (matrices, gains):
                optimizer.step()
                optimizer.zero_grad()
        total += loss.item()
    accelerator.print(f"epoch {epoch} loss {total / len(loader):.4f}")

import torch

SUBJECTS = ["the baker", "a tired sailor", "my aunt", "the old clock"]
ENDINGS = ["woke early", "stopped at noon", "waited by the harbour wall"]
TEXTS = [f"{subject} {ending}" for subject in SUBJECTS for ending in ENDINGS]


def build_loader(tokenizer):
    def collate(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    return torch.utils.data.DataLoader(TEXTS, batch_size=3, shuffle=True, collate_fn=collate)

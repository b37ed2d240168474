import torch

TEXTS = ["<image> a cat", "<image> a dog", "a bird"] + ["<image> a cow"] * 5


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, number):
        ids = [i for word in TEXTS[number].split() for i in ([1] * 4 if word == "<image>" else [len(word) + 2])]
        ids = torch.tensor(ids + [0] * (8 - len(ids)))
        return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(3, 8, 8)}

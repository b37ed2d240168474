import torch


class Leaves(torch.utils.data.Dataset):
    def __init__(self, count, size, classes):
        self.labels = torch.arange(count) % classes
        self.images = torch.randn(count, 3, size, size) + self.labels.view(-1, 1, 1, 1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"pixel_values": self.images[index], "labels": self.labels[index]}

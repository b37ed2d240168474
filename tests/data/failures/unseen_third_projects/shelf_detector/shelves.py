import torch
from torch.utils.data import DataLoader, Dataset


class Shelves(Dataset):
    def __init__(self, count, size):
        self.items = [self.draw(size) for _ in range(count)]

    @staticmethod
    def draw(size):
        products = int(torch.randint(1, 5, ()))
        corners = torch.randint(0, size - 16, (products, 2))
        boxes = torch.cat([corners, corners + torch.randint(8, 16, (products, 2))], dim=1)
        image = torch.rand(3, size, size) * 0.2
        for left, top, right, bottom in boxes.tolist():
            image[:, top:bottom, left:right] = 0.9
        return image, {"boxes": boxes.float(), "labels": torch.ones(products, dtype=torch.long)}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def build_loader(count, size, batch_size):
    dataset = Shelves(count, size)
    return DataLoader(dataset, batch_size=batch_size, shuffle=True)

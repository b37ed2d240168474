import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

PLANS = 4
MEASURES = 6


def build_loaders(cfg):
    plan = torch.randint(0, PLANS, (cfg["customers"],))
    usage = torch.randn(cfg["customers"], MEASURES)
    left = (usage[:, 0] + 0.3 * plan > 0.8).long()
    table = TensorDataset(plan, usage, left)
    cut = int(len(table) * (1 - cfg["valid_fraction"]))
    train, valid = random_split(table, [cut, len(table) - cut])
    train_loader = DataLoader(train, batch_size=cfg["batch_size"], shuffle=True)
    valid_loader = DataLoader(valid, batch_size=cfg["batch_size"])
    return train_loader, valid_loader

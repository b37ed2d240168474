from pathlib import Path

import torch
import yaml
from accelerate import Accelerator
from accelerate.utils import set_seed
from customers import MEASURES, PLANS, build_loaders
from network import ChurnNet

cfg = yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())
set_seed(cfg["seed"])
accelerator = Accelerator(cpu=True)
model = ChurnNet(PLANS, MEASURES, cfg["hidden"], cfg["dropout"])
optimizer = torch.optim.AdamW(model.parameters(), lr=cfg["learning_rate"])
model, optimizer, train_loader, valid_loader = accelerator.prepare(model, optimizer, *build_loaders(cfg))

for epoch in range(cfg["epochs"]):
    model.train()
    for plan, usage, left in train_loader:
        loss = torch.nn.functional.cross_entropy(model(plan, usage), left)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(plan, usage).argmax(dim=1) == left for plan, usage, left in valid_loader])
    accelerator.print(f"epoch {epoch} accuracy {hits.float().mean().item():.2f}")

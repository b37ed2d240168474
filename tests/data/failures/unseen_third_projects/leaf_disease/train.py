import tempfile
from pathlib import Path

import yaml
import zoo
from leaves import Leaves
from network import load_classifier
from transformers import Trainer, TrainingArguments, set_seed

cfg = yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())
set_seed(cfg["seed"])
with tempfile.TemporaryDirectory() as work:
    model = load_classifier(zoo.fetch(f"{work}/pretrained"), cfg["classes"])
    args = TrainingArguments(
        f"{work}/run", save_strategy="no", report_to="none", use_cpu=True, **cfg["training"]
    )
    leaves = Leaves(12, cfg["image_size"], len(cfg["classes"]))
    Trainer(model=model, args=args, train_dataset=leaves).train()

import tempfile
from pathlib import Path

import yaml
from charts import ChartCollator, load_charts
from network import build_model, build_processor
from transformers import Trainer, TrainingArguments, set_seed
from vocabulary import build_tokenizer

cfg = yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())
set_seed(cfg["seed"])
charts = load_charts()
tokenizer = build_tokenizer([row["text"] for row in charts], extra=[cfg["processor"]["image_token"]])
processor = build_processor(cfg, tokenizer)
model = build_model(cfg, processor)

with tempfile.TemporaryDirectory() as output:
    args = TrainingArguments(output, save_strategy="no", report_to="none", use_cpu=True, **cfg["training"])
    Trainer(model=model, args=args, train_dataset=charts, data_collator=ChartCollator(processor)).train()

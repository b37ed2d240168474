from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM


def load_model(base_path, adapter_path):
    base = AutoModelForSeq2SeqLM.from_pretrained(base_path)
    base.config.use_cache = False
    model = PeftModel.from_pretrained(base, adapter_path)
    return model.train()

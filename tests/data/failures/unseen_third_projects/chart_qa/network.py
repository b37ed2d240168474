from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)


def build_processor(cfg, tokenizer):
    side = cfg["vision"]["image_size"]
    images = CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    return LlavaProcessor(images, tokenizer, patch_size=cfg["vision"]["patch_size"], **cfg["processor"])


def build_model(cfg, processor):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(**cfg["vision"], **sizes),
        text_config=LlamaConfig(vocab_size=len(processor.tokenizer), **sizes),
        image_token_index=processor.image_token_id,
    )
    model = LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    return model

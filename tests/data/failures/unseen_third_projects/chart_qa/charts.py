import random

from PIL import Image, ImageDraw

POSITIONS = ["first", "second", "third"]


def load_charts(count=8):
    rows = []
    for _ in range(count):
        heights = random.sample(range(8, 38), 3)
        image = Image.new("RGB", (48, 40), "white")
        for bar, height in enumerate(heights):
            ImageDraw.Draw(image).rectangle([4 + 15 * bar, 40 - height, 13 + 15 * bar, 40], fill="navy")
        answer = POSITIONS[heights.index(max(heights))]
        rows.append({"image": image, "text": f"USER : which bar is tallest ? ASSISTANT : the {answer}"})
    return rows


class ChartCollator:
    def __init__(self, processor):
        self.processor = processor

    def __call__(self, rows):
        prompts = [f"{self.processor.image_token} {row['text']}" for row in rows]
        images = [row["image"] for row in rows]
        batch = self.processor(text=prompts, images=images, padding=True, return_tensors="pt")
        skipped = (batch["attention_mask"] == 0) | (batch["input_ids"] == self.processor.image_token_id)
        batch["labels"] = batch["input_ids"].masked_fill(skipped, -100)
        return batch

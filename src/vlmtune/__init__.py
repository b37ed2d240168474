"""Fine-tune vision-language models on your own images and videos."""

MARKERS = ["<|im_start|>", "<|im_end|>"]
ROLES = "system user assistant"
SYSTEM = "You answer travel questions briefly ."
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

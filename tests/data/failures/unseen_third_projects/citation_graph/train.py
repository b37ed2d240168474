import settings
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from graph import load_graph
from layers import TopicModel

set_seed(settings.SEED)
accelerator = Accelerator(cpu=True)
features, edges, topics = load_graph()
known = torch.arange(settings.NODES) % 2 == 0
model = TopicModel(settings.FEATURES, settings.HIDDEN, settings.CLASSES, settings.RELATIONS)
optimizer = torch.optim.Adam(model.parameters(), lr=settings.LEARNING_RATE)
model, optimizer = accelerator.prepare(model, optimizer)

for epoch in range(settings.EPOCHS):
    logits = model(features, edges)
    loss = torch.nn.functional.cross_entropy(logits[known], topics[known])
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accuracy = (logits.argmax(dim=-1) == topics)[~known].float().mean()
    accelerator.print(f"epoch {epoch} loss {loss.item():.3f} held-out accuracy {accuracy.item():.2f}")

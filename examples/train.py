"""A small, ordinary training script with changing batch shapes. It knows nothing of elbowroom."""

import random

import torch
from torch import nn

VOCABULARY = 512


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(0)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=1024, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=4)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 128), encoder, nn.Linear(128, VOCABULARY)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, 21):
        tokens = torch.randint(VOCABULARY, (16, random.randint(32, 160)), device=device)
        successors = (tokens + 1) % VOCABULARY
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), successors.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step} on {device}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

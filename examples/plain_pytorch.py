"""FedSAP's losses, bank and curriculum in a plain PyTorch loop: python plain_pytorch.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from fedsap_app import Bank, alignment_loss, class_prototypes, pool, ramp, separation_loss

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
clients = [(x[rows].float() / 16, y[rows]) for rows in (y < 6, y >= 4)]
models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in clients]
bank = Bank.empty(num_classes=10, dim=32)

for t in range(1, 11):
    reports = []
    for (images, labels), model in zip(clients, models, strict=True):
        encoder, head = model[:-1], model[-1]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for rows in torch.randperm(len(labels)).split(32):
            features = encoder(images[rows])
            loss = nn.functional.cross_entropy(head(features), labels[rows])
            loss += ramp("linear", t, start=2, end=10) * alignment_loss(
                features, labels[rows], bank
            )
            loss += 0.1 * separation_loss(features, labels[rows], bank, scale=32)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        reports.append(class_prototypes(encoder(images), labels))
    bank = pool(reports, num_classes=10)
    print(f"Round {t}: loss {loss:.3f}, {bank.present.sum()} prototypes")

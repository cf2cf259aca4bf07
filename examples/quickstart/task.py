"""The model and the data: scikit-learn's digits, of which each client has five."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_CLASSES, DIM = 10, 32


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.head = nn.Linear(DIM, NUM_CLASSES)


def load_data(partition_id, num_partitions):
    """A client's loaders of training and test images."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    is_held = (labels - 3 * partition_id) % NUM_CLASSES < 5
    rows = is_held.nonzero().flatten()[partition_id::num_partitions]
    train, test = (
        TensorDataset(images[part].float() / 16, labels[part])
        for part in rows.tensor_split([len(rows) * 4 // 5])
    )
    return DataLoader(train, batch_size=8, shuffle=True), DataLoader(test, batch_size=64)

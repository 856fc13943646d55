"""scikit-learn's bundled 8 x 8 digits, and the training loop that several examples share."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
X, X_TEST, Y, Y_TEST = map(
    torch.tensor,
    train_test_split((images / 8 - 1).astype("float32"), labels, test_size=0.25, random_state=0),
)


def fit(model, epochs, rate=3e-3):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(X)).split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(X[batch]), Y[batch]).backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracy(model):
    return 100 * (model(X_TEST).argmax(1) == Y_TEST).float().mean().item()

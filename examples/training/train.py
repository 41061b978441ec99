"""Train a small neural network on scikit-learn's handwritten digits."""

import argparse
import json
import pickle
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

DIGITS = np.arange(10)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--decay", type=float, default=1e-4)
    parser.add_argument("--layers", type=int, nargs="+", default=[64])
    parser.add_argument("--optimiser", choices=["adam", "sgd"], default="adam")
    parser.add_argument("--momentum", type=float, default=0.9)
    parser.add_argument("--augment", action="store_true", help="also train on shifted copies of each image")
    parser.add_argument("--epochs", type=int, default=54)
    parser.add_argument("--output", type=Path, default=Path("output"))
    return parser.parse_args()


def shifted(images, labels):
    squares = images.reshape(-1, 8, 8)
    copies = [np.roll(squares, by, axis).reshape(-1, 64) for axis in (1, 2) for by in (-1, 1)]
    return np.concatenate([images, *copies]), np.tile(labels, 5)


def save(value, path):
    """A file that is renamed into place is never seen half written."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def main():
    args = arguments()
    images, labels = load_digits(return_X_y=True)
    x, val_x, y, val_y = train_test_split(images / 16, labels, test_size=0.3, random_state=0, stratify=labels)
    if args.augment:
        x, y = shifted(x, y)

    args.output.mkdir(exist_ok=True)
    checkpoint = args.output / "last.ckpt"
    if checkpoint.exists():
        done, model, best = pickle.loads(checkpoint.read_bytes())
        print(f"resuming after {done} epochs")
    else:
        settings = {"learning_rate_init": args.rate, "alpha": args.decay, "momentum": args.momentum}
        model = MLPClassifier(args.layers, solver=args.optimiser, batch_size=16, random_state=0, **settings)
        done, best = 0, None

    for epoch in range(done + 1, args.epochs + 1):
        model.partial_fit(x, y, classes=DIGITS)
        loss = log_loss(val_y, model.predict_proba(val_x))
        if best is None or loss < best["val"]["loss"]:
            scores = {"loss": loss, "accuracy": model.score(val_x, val_y)}
            best = {"epoch": epoch, "val": scores, "model": pickle.dumps(model)}
        save((epoch, model, best), checkpoint)
        print(f"epoch {epoch}  train_loss: {model.loss_:.6f}  val_loss: {loss:.6f}")

    (args.output / "model.pkl").write_bytes(best["model"])
    (args.output / "metrics.json").write_text(json.dumps({"best_epoch": best["epoch"], "val": best["val"]}))


if __name__ == "__main__":
    main()

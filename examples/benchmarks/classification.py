"""Cross-validated accuracy of a classifier on class directories, or its speed against timm's."""

import argparse
import tempfile
from pathlib import Path

import lightning
import numpy as np
import timm
import torch
from loading import write_photos
from measurement import CPU_TRAINER_ARGUMENTS, measure_seconds, print_metrics
from PIL import Image
from scipy import ndimage
from torchvision import transforms

import leafspot


def write_black_background_copy(root: str, output_directory: Path) -> Path:
    """Set each photo's grey or dark background to black, so that it cannot leak the class."""
    for sample in leafspot.ImageFolderDataModule(root).samples():
        image = Image.open(sample.path).convert("RGB")
        _, saturation, value = np.asarray(image.convert("HSV")).transpose(2, 0, 1)
        pixels = np.array(image)
        is_plant = (
            (pixels[..., 1].astype(int) - pixels[..., 2] > 3) & (value > 25) & (saturation > 12)
        )
        leaf_mask = ndimage.binary_fill_holes(
            ndimage.binary_closing(np.pad(is_plant, 4, "edge"), iterations=3)
        )
        pixels[~ndimage.binary_opening(leaf_mask, iterations=3)[4:-4, 4:-4]] = 0
        (output_directory / sample.names[0]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(output_directory / sample.names[0] / f"{sample.path.stem}.png")
    return output_directory


def measure_accuracy(data, make_model, seed: int, epochs: int) -> None:
    results = []
    seconds = measure_seconds(
        lambda: results.append(
            leafspot.cross_validate(
                make_model, data, seed=seed, max_epochs=epochs, **CPU_TRAINER_ARGUMENTS
            )
        )
    )
    scores = [fold.metrics["balanced_accuracy"] for fold in results[0].folds]
    print_metrics(
        "balanced accuracy",
        mean=float(np.mean(scores)),
        folds=np.round(scores, 3).tolist(),
        seconds=seconds,
    )


def make_timm_model(model, class_count: int):
    baseline = timm.create_model(
        model.hparams.backbone, pretrained=True, num_classes=class_count
    ).eval()
    normalise = transforms.Normalize(
        baseline.pretrained_cfg["mean"], baseline.pretrained_cfg["std"]
    )
    resize = transforms.Resize((model.image_size, model.image_size))
    return baseline, transforms.Compose([resize, transforms.ToTensor(), normalise])


def measure_training_speed(data, seed: int, epochs: int, temporary_directory: Path) -> None:
    """Time one uncached fold against a frozen timm model that encodes each photo each epoch."""
    fold, model = data.folds(5, seed)[0], leafspot.TransferClassifier(data.class_names)
    trainer = leafspot.make_trainer(
        max_epochs=epochs, default_root_dir=temporary_directory, **CPU_TRAINER_ARGUMENTS
    )
    leafspot_seconds = measure_seconds(lambda: trainer.fit(model, fold))

    baseline, preprocess = make_timm_model(model, len(data.class_names))
    baseline.requires_grad_(False).get_classifier().requires_grad_(True)
    optimizer = torch.optim.AdamW(baseline.get_classifier().parameters(), 3e-3)
    flips = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()])
    samples = fold.samples("train")
    labels = torch.cat([sample.labels for sample in samples])

    def load_batch(batch_samples):
        return torch.stack(
            [preprocess(Image.open(sample.path).convert("RGB")) for sample in batch_samples]
        )

    def train_baseline() -> None:
        for _ in range(epochs):
            for indices in torch.randperm(len(samples)).split(16):
                logits = baseline(
                    torch.stack([flips(x) for x in load_batch(samples[index] for index in indices)])
                )
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(
                    logits, labels[indices], 1 / labels.bincount()
                ).backward()
                optimizer.step()

    timm_seconds = measure_seconds(train_baseline)
    print_metrics(
        "one fold, seconds",
        leafspot=leafspot_seconds,
        timm=timm_seconds,
        ratio=timm_seconds / leafspot_seconds,
    )
    test_samples = fold.samples("test")
    with torch.no_grad():
        y_pred = baseline(load_batch(test_samples)).argmax(1)
        y_true = torch.cat([s.labels for s in test_samples])
    print_metrics(
        "its balanced accuracy",
        leafspot=leafspot.evaluate(model, fold).metrics["balanced_accuracy"],
        timm=float(np.mean([(y_pred[y_true == c] == c).float().mean() for c in y_true.unique()])),
    )

    paths = sorted(write_photos(temporary_directory / "12mp", 16, (4000, 3000)).glob("*.jpg"))
    with torch.inference_mode():
        timm_seconds = measure_seconds(
            lambda: [baseline(preprocess(Image.open(p).convert("RGB"))[None]) for p in paths], 3
        )
    leafspot_seconds = measure_seconds(lambda: model.predict(temporary_directory / "12mp"), 3)
    print_metrics(
        "predict, ms a 12-megapixel photo",
        leafspot=leafspot_seconds / 0.016,
        timm=timm_seconds / 0.016,
        ratio=timm_seconds / leafspot_seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--compact", action="store_true", help="score CompactClassifier")
    parser.add_argument("--black-backgrounds", action="store_true")
    parser.add_argument("--speed", action="store_true", help="time one fold and predict")
    parser.add_argument("--seed", type=int, default=100, help="of the folds")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    lightning.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = arguments.root
        if arguments.black_backgrounds:
            root = write_black_background_copy(root, Path(temporary_directory))
        data = leafspot.ImageFolderDataModule(root)
        model_class = (
            leafspot.CompactClassifier if arguments.compact else leafspot.TransferClassifier
        )
        if arguments.speed:
            measure_training_speed(
                data, arguments.seed, arguments.epochs, Path(temporary_directory)
            )
        else:
            measure_accuracy(
                data, lambda: model_class(data.class_names), arguments.seed, arguments.epochs
            )


if __name__ == "__main__":
    main()

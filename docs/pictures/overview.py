"""Draw overview.jpg: a synthetic test leaf, and its two results."""

import tempfile
from pathlib import Path

import lightning
from PIL import Image

import leafspot
from leafspot.images.drawing import make_image_grid

lightning.seed_everything(0)
with tempfile.TemporaryDirectory() as temporary_directory:
    root = leafspot.make_synthetic_leaves(
        Path(temporary_directory, "leaves"), size=640, spot_sides=(20, 50)
    )
    data = leafspot.VOCDataModule(root)
    detector = leafspot.ImprovedFasterRCNN(data.class_names)
    leafspot.make_trainer(max_steps=300, default_root_dir=temporary_directory).fit(detector, data)
    path = max(data.samples("test"), key=lambda s: (len(s.labels.unique()), len(s.labels))).path
    models = (detector, leafspot.SeverityEstimator(detector))
    grid = make_image_grid([Image.open(path), *(model.predict(path)[0].plot() for model in models)])
grid.thumbnail((1200, 1200))
grid.save(Path(__file__).with_suffix(".jpg"), quality=90)

"""Print, as JSON, what each saved file named on the command line predicts for `photos/`.

Each file is opened in a process of its own, which has imported nothing of leafspot.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DIRECTORY = Path(__file__).parent


def define_custom_head():
    import leafspot

    class ScaledHead(leafspot.CenterLossHead):
        __qualname__ = "ScaledHead"

        def __init__(self, in_features, num_classes, temperature=2.0):
            super().__init__(in_features, num_classes)
            self.temperature = temperature

        def forward(self, features):
            return super().forward(features) / self.temperature

    return ScaledHead


def predict_file(name):
    import leafspot

    _head = define_custom_head() if "own_head" in name else None  # kept alive until it is found
    model = leafspot.load_model(DIRECTORY / "models" / name)
    results = model.predict(DIRECTORY / "photos", precision="32-true")
    table = leafspot.to_table(results).drop(columns="path")
    return {
        "class_names": model.class_names,
        "fingerprint_counts": {
            split: len(rows) for split, rows in getattr(model, "fit_fingerprints", {}).items()
        },
        "rows": json.loads(table.to_json(orient="records")),
    }


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["lightning", "pandas", "timm"])
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1
    ) as pool:
        names = sys.argv[1:]
        print(json.dumps(dict(zip(names, pool.map(predict_file, names), strict=True)), indent=1))

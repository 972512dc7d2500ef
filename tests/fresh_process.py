"""Load a saved model in a process that has imported nothing of leafspot."""

import importlib
import multiprocessing
import socket
import sys
from concurrent.futures import ProcessPoolExecutor

multiprocessing.set_forkserver_preload(["lightning", "pandas", "timm"])


def load_and_predict(paths, photos, options):
    assert "leafspot" not in sys.modules
    socket.socket.connect = None  # so that any download fails
    import leafspot

    importlib.import_module("custom_head")
    models = map(leafspot.load_model, paths)
    return [(m.get_config(), leafspot.to_table(m.predict(photos, **options))) for m in models]


def load_in_fresh_process(paths, photos, options):
    """Return the config and the table of predictions of the model at each path."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(load_and_predict, paths, photos, options).result()

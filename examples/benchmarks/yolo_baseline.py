"""Ultralytics YOLO11n. It is AGPL, and no dependency of leafspot: pip install ultralytics."""

import copy
import os
import tempfile
from pathlib import Path

import torch
from measurement import DEVICE, WORKER_COUNT

import leafspot

BATCH_SIZE = 4 if DEVICE == "cpu" else 16  # its default would give a CPU too few steps


def import_ultralytics():
    """Import it offline, and keep torch's thread count, which the import and each run reset."""
    thread_count = torch.get_num_threads()
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false", "YOLO_AUTOINSTALL": "false"}
    import ultralytics.nn.tasks

    ultralytics.utils.torch_utils.NUM_THREADS = thread_count
    torch.set_num_threads(thread_count)
    return ultralytics


def make_predictor(
    network: torch.nn.Module | None,
    image_size: int,
    min_score: float = 0.001,
    is_16_bit: bool = False,
):
    model = import_ultralytics().YOLO("yolo11n.yaml")
    model.model = network or model.model

    def predict(path) -> dict:
        settings = {"imgsz": image_size, "conf": min_score, "iou": 0.5, "device": DEVICE}
        settings["quantize"] = 16 if is_16_bit else None
        boxes = model.predict(str(path), verbose=False, **settings)[0].boxes
        return {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls.long()}

    predict.network = model.model
    return predict


def train_detector(weights: str, data: leafspot.VOCDataModule, run) -> object:
    """`weights` is a checkpoint, or `yolo11n.yaml` to start from scratch."""
    model, image_size = import_ultralytics().YOLO(weights), data.framing.image_size
    is_16_bit = run.precision == "bf16-mixed" and DEVICE != "cpu"  # its CPU path is float32 only
    ema_models = []

    def copy_predictor():
        return make_predictor(copy.deepcopy(ema_models[0]), image_size, is_16_bit=is_16_bit)

    def skip_validation(trainer) -> None:
        # Under a time limit it would validate after each epoch; that time goes to training.
        trainer.validate = lambda: ({}, 0.0)
        trainer.final_eval = trainer.save_model = lambda: False
        ema_models.append(trainer.ema.ema)
        run.start_timer()

    model.add_callback("on_train_start", skip_validation)
    model.add_callback("on_train_batch_end", lambda _: run.record_step(copy_predictor))
    with tempfile.TemporaryDirectory() as temporary_directory:
        data.write(Path(temporary_directory, "data"), "yolo")
        try:
            model.train(
                data=str(next(Path(temporary_directory, "data").glob("*.yaml"))),
                time=run.seconds / 3600,
                seed=run.seed,  # it reseeds every generator
                deterministic=False,  # True would slow every later run too
                amp="bf16" if is_16_bit else False,
                imgsz=image_size,
                batch=BATCH_SIZE,
                nbs=BATCH_SIZE,  # a step for each batch: the time limit allows few steps
                optimizer="AdamW",
                lr0=0.002,
                warmup_epochs=0.3,
                warmup_bias_lr=0.0,
                close_mosaic=1,
                flipud=0.5,
                cache="ram",
                device=DEVICE,
                workers=WORKER_COUNT,
                plots=False,
                project=temporary_directory,
            )
        except FileNotFoundError:  # it looks for the checkpoint that it was told not to save
            if not ema_models:
                raise
    return copy_predictor()

"""Export a detector, locator or classifier to one ONNX file."""

import argparse
from pathlib import Path

import leafspot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint, or a model directory")
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--int8-photos", help="calibration photos, to quantise a detector to int8")
    arguments = parser.parse_args()
    if arguments.output.suffix != ".onnx":
        parser.error(f"output={arguments.output} must end in .onnx")
    model = leafspot.load_model(arguments.model)
    print("Wrote", leafspot.export_onnx(model, arguments.output, int8_photos=arguments.int8_photos))


if __name__ == "__main__":
    try:
        main()
    except (leafspot.LeafspotError, FileNotFoundError) as error:
        raise SystemExit(error) from None

"""Write a detector's boxes as label files, to correct in a labelling tool."""

import argparse

import leafspot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a detector's checkpoint, directory, or ONNX file")
    parser.add_argument("photos", help="a directory")
    parser.add_argument("--format", choices=["voc", "coco", "yolo", "labelme"], default="voc")
    parser.add_argument("--output", help="a new directory; by default, that of the photos")
    arguments = parser.parse_args()
    detections = leafspot.load_model(arguments.model).predict(arguments.photos, on_error="skip")
    leafspot.write_labels(detections, arguments.output or arguments.photos, arguments.format)
    print(f"Wrote {sum(map(len, detections))} boxes for {len(detections)} photos")


if __name__ == "__main__":
    try:
        main()
    except (leafspot.LeafspotError, FileNotFoundError) as error:
        raise SystemExit(error) from None

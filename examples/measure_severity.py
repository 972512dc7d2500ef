"""Measure the diseased percentage of each leaf in a directory, into a CSV file."""

import argparse

import leafspot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", help="a lesion detector's checkpoint, directory, or ONNX file")
    parser.add_argument("photos", help="a directory")
    parser.add_argument("table", help="the CSV file to write")
    parser.add_argument("--locator", help="a leaf locator, for field photos or several leaves")
    parser.add_argument("--pixels-per-mm", type=float, help="for areas in square millimetres")
    parser.add_argument("--pictures", help="a directory for a plot of each result")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing table")
    arguments = parser.parse_args()
    model = leafspot.SeverityEstimator(
        leafspot.load_model(arguments.detector),
        locator=arguments.locator and leafspot.load_model(arguments.locator),
        pixels_per_mm=arguments.pixels_per_mm,
    )
    path = leafspot.predict_to_csv(
        model,
        arguments.photos,
        arguments.table,
        pictures=arguments.pictures,
        overwrite=arguments.overwrite,
    )
    print(f"Wrote {path}")


if __name__ == "__main__":
    try:
        main()
    except (leafspot.LeafspotError, OSError) as error:
        raise SystemExit(error) from None

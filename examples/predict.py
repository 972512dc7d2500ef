"""Predict a directory of photos into a CSV file and plots. Rerun it to resume."""

import argparse

import leafspot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint, a model directory, or an ONNX file")
    parser.add_argument("photos", help="a directory")
    parser.add_argument("table", help="the CSV file to write")
    parser.add_argument("--pictures", help="a directory for a plot of each result")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing table")
    arguments = parser.parse_args()
    path = leafspot.predict_to_csv(
        leafspot.load_model(arguments.model),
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

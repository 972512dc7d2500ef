"""Any model and DataModule under LightningCLI: python cli.py fit --config detector.yaml"""

from lightning.pytorch.cli import LightningCLI

from leafspot.errors import require


class LeafCLI(LightningCLI):
    def add_arguments_to_parser(self, parser) -> None:
        parser.link_arguments(
            "data.class_names", "model.init_args.class_names", apply_on="instantiate"
        )


if __name__ == "__main__":
    require("cli", "jsonargparse")
    LeafCLI(auto_configure_optimizers=False)

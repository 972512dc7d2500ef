"""Maize transfer learning. Its comparison is with and without transfer and augmentation."""

from functools import partial

from runner import make_parser, run_recipe

from leafspot import recipes

SMALL_OVERRIDES = {
    True: {"views": 4, "image_size": 160, "data": {"batch_size": 32}},
    False: {"widths": (16, 32, 64), "hidden": 128, "image_size": 64, "data": {"batch_size": 32}},
}

if __name__ == "__main__":
    arguments = make_parser(__doc__, "a directory for each class").parse_args()

    def make_recipe(transfer: bool = True, augment: bool = True) -> recipes.Recipe:
        overrides = SMALL_OVERRIDES[transfer] if arguments.small else {}
        return recipes.maize_transfer(
            arguments.root, transfer=transfer, augment=augment, **overrides
        )

    variants = {
        "from scratch": partial(make_recipe, transfer=False, augment=False),
        "augmentation": partial(make_recipe, transfer=False),
        "transfer": partial(make_recipe, augment=False),
        "both": make_recipe,
    }
    run_recipe(arguments, make_recipe, variants, small_max_steps=600)

"""Field diagnosis. Its comparison is with and without background masking."""

from functools import partial

from runner import make_parser, run_recipe

import leafspot

SMALL_OVERRIDES = {
    "backbone": "resnet18.a1_in1k",
    "image_size": 128,
    "locator": {"backbone": "mobilenetv2_100.ra_in1k", "width": 64},
}

if __name__ == "__main__":
    parser = make_parser(__doc__, "a directory for each class, of leaves on a plain background")
    parser.add_argument("field", help="the same classes in the field, to test on")
    parser.add_argument("--locator", help="the checkpoint of a trained locator, to use in all runs")
    arguments = parser.parse_args()
    overrides = dict(SMALL_OVERRIDES) if arguments.small else {}
    if arguments.locator:
        overrides["locator"] = leafspot.LeafLocator.load_from_checkpoint(arguments.locator)
    make_recipe = partial(leafspot.recipes.field_diagnosis, arguments.root, **overrides)
    field_data = leafspot.ImageFolderDataModule(arguments.field, split=(0, 0, 1))
    variants = {"whole photos": partial(make_recipe, cut_out=False), "cut out": make_recipe}
    run_recipe(
        arguments,
        make_recipe,
        variants,
        120,
        lambda recipe: leafspot.evaluate(recipe.model, field_data),
    )

"""The maize detector. Its comparison is with and without center loss."""

from functools import partial

from runner import make_parser, run_recipe

from leafspot import ClassHead, recipes

SMALL_OVERRIDES = {
    "backbone": "mobilenetv2_100.ra_in1k",
    "width": 64,
    "hidden": 256,
    "anchor_sizes": (16, 32, 64, 128),
    "sampled_regions": 64,
    "data": {"image_size": 288, "window": 288, "crop": 160, "batch_size": 4},
}

if __name__ == "__main__":
    arguments = make_parser(__doc__, "a VOC directory").parse_args()
    make_recipe = partial(
        recipes.maize_detector, arguments.root, **SMALL_OVERRIDES if arguments.small else {}
    )
    variants = {
        "softmax alone": partial(make_recipe, head=ClassHead),
        "with center loss": make_recipe,
    }
    run_recipe(arguments, make_recipe, variants, small_max_steps=1000)

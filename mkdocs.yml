site_name: leafspot
site_description: Find, name and measure plant leaf diseases in photos
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - data.md
  - splits.md
  - detection.md
  - classification.md
  - field.md
  - models.md
  - extending.md
  - evaluation.md
  - recipes.md
  - scaling.md
  - benchmarks.md
  - architecture.md
  - api.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members:  # those of base classes that have no entry
              - predict
              - stream
              - score_threshold
              - losses
              - pool
              - with_classes
              - save
              - load_from_checkpoint
              - save_pretrained
              - from_pretrained
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            docstring_options:
              warnings: false  # constructors pass arguments on to their parents

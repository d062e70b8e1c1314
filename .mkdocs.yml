site_name: jax_bptt
theme:
  name: material
  font: false
nav:
  - First steps: index.md
  - Coming from torch, Keras or flax: coming_from.md
  - The derivation: derivation.md
  - Layers: layers.md
  - Batches and losses: networks.md
  - Training: training.md
  - Loaders and large data: data.md
  - Recipes: recipes.md
  - Ways to the gradient: methods.md
  - Identifying a machine: identification.md
  - Looking inside a network: analysis.md
  - Working with other frameworks: frameworks.md
  - Examples and scores: examples.md
  - Performance: performance.md
  - Files and limits: files.md
  - Architecture: architecture.md
  - API: api.md
  - Changelog: changelog.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic}
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.js

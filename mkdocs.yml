site_name: gradtx
site_description: Composable gradient transformations for PyTorch
strict: true
use_directory_urls: false  # So that the site can be read from its files.
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            extensions: ["docs/site_hooks.py:FencedExamples"]
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Overview: index.md
  - Start: [concepts.md, choosing.md, optimizer.md, frameworks.md, switching.md, optax.md]
  - Train: [long-runs.md, configs.md, checkpoints.md, memory.md, distributed.md, matrix.md, functional.md]
  - Extend: [writing-transforms.md, contributing.md, architecture.md]
  - Look up: [reference.md, performance.md, limits.md, glossary.md]

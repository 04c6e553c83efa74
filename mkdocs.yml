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
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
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
  - tutorial.md
  - sharp-edges.md
  - Recipes:
      - recipes/lora.md
      - recipes/least-memory.md
      - recipes/muon-fsdp2.md
      - recipes/find-spike.md
      - recipes/qk-clip.md
      - recipes/laprop.md
      - recipes/sweep.md
  - Guides:
      - guides/choosing.md
      - guides/rates.md
      - guides/frameworks.md
      - guides/configs.md
      - guides/switching.md
      - guides/optax.md
      - guides/long-runs.md
      - guides/checkpoints.md
      - guides/memory.md
      - guides/distributed.md
      - guides/devices.md
      - guides/matrix.md
      - guides/writing-transforms.md
      - guides/functional.md
  - Reference:
      - reference/api.md
      - reference/chains.md
      - reference/optimizer.md
      - reference/checkpoints.md
      - reference/memory.md
      - reference/distributed.md
      - reference/matrix.md
      - reference/rules.md
      - reference/differences.md
      - reference/performance.md
      - reference/limits.md
      - reference/glossary.md
  - Internals: [architecture.md, contributing.md]

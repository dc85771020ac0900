site_name: gradrail
site_description: Composable optimizers, gradient clipping and skipping for PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start here: index.md
  - Concepts: concepts.md
  - Training:
      - Switching from torch.optim: switching.md
      - Trainers: trainers.md
      - Low precision: low-precision.md
      - Optimizers: optimizers.md
      - Which one should I use?: choosing.md
      - Recipes: recipes.md
      - Sparse gradients: sparse.md
      - Seeing what happened: monitoring.md
      - Accelerators: accelerators.md
      - Many processes: distributed.md
      - Checkpoints: checkpoints.md
      - Pitfalls: pitfalls.md
  - Meta-learning: meta-learning.md
  - Write your own: write-your-own.md
  - Reference:
      - API: api.md
      - Coming from elsewhere: migrating.md
      - Performance: performance.md
      - Stored formats: formats.md
      - Architecture: architecture.md
validation:
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

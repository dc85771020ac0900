site_name: gradrail
site_description: Composable optimizers, gradient clipping and skipping for PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - The idea: index.md
  - Switching from torch.optim: switching.md
  - Optimizers: optimizers.md
  - Low precision: low-precision.md
  - Sparse gradients: sparse.md
  - Recipes: recipes.md
  - Trainers: trainers.md
  - Seeing what happened: monitoring.md
  - Which one should I use?: choosing.md
  - Meta-learning: meta-learning.md
  - Write your own: write-your-own.md
  - Accelerators: accelerators.md
  - Many processes: distributed.md
  - Checkpoints: checkpoints.md
  - Pitfalls: pitfalls.md
  - Coming from elsewhere: migrating.md
  - API: api.md
  - Performance: performance.md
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

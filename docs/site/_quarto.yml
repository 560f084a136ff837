# The site's settings. tools/build_docs.py expands the sidebars' patterns, and refuses a page that none of them lists.
project:
  type: website
  resources: [data_samples/licences/*]

from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-tex_math_dollars-implicit_figures

format:
  html:
    theme: default
    css: styles.css
    toc: true
    code-overflow: wrap
    grid: {body-width: 950px}

website:
  title: trainlab
  page-navigation: true
  navbar:
    search: true
    left:
      - {text: Manual, href: index.md}
      - {text: Reference, href: docs/reference/01-training.md}
      - {text: Source, href: docs/developing.md}
  sidebar:
    - title: Manual
      contents:
        - section: Start
          contents: [index.md, nbs/index.ipynb, docs/plain-loop.md, docs/lightning.md, docs/pretrained.md]
        - section: Tutorials
          contents: [nbs/tutorials/bad_data.ipynb, nbs/tutorials/messy_folder.ipynb, nbs/tutorials/learning_rate.ipynb, nbs/tutorials/detached.ipynb, nbs/tutorials/*]
        - section: Training
          contents: [docs/trainer.md, docs/examples.md, docs/runs.md, docs/sharing.md, docs/secrets.md, docs/dashboard.md, docs/previews.md, docs/layers.md, docs/sweeps.md, docs/scaling.md, docs/trackers.md]
        - section: When it goes wrong
          contents: [docs/hunting.md, docs/suspects.md, docs/labels.md, docs/audit.md]
        - section: Data and scores
          contents: [docs/audio.md, docs/manifests.md, docs/shards.md, docs/splits.md, docs/metrics.md]
        - section: Recipes
          contents: [docs/cli.md, docs/denoise.md, docs/samplernn.md, docs/ocr.md, docs/mesh.md, docs/asr.md, docs/classify.md, docs/recipes.md, docs/export.md]
        - section: Figures, limits and credits
          contents: [docs/performance.md, docs/limits.md, CHANGELOG.md, data_samples/README.md]
    - title: Reference
      contents: [docs/reference/*]
    - title: Source
      collapse-level: 1
      contents:
        - docs/developing.md
        - section: The core, to read first
          contents: [nbs/trainer/engine.ipynb, nbs/loop/step.ipynb, nbs/hunt/guard/plugin.ipynb]
        - section: Audio files
          contents: [nbs/audio/*]
        - section: Data
          contents: [nbs/data/*, nbs/data/batching/*, nbs/data/corpora/*, nbs/data/splitting/*]
        - section: Shards
          contents: [nbs/data/shards/*]
        - section: The run folder
          contents: [nbs/store/*]
        - section: State
          contents: [nbs/state/*]
        - section: The loop
          contents: [nbs/distributed.ipynb, nbs/loop/objective/*, nbs/loop/*]
        - section: Evaluation
          contents: [nbs/evaluation/*]
        - section: Metrics
          contents: [nbs/metrics/*]
        - section: Hunting
          contents: [nbs/hunt/guard/*, nbs/hunt/suspects/*, nbs/hunt/layers/*, nbs/hunt/*]
        - section: Export
          contents: [nbs/deploy/*]
        - section: Trackers
          contents: [nbs/trackers/*]
        - section: Widgets
          contents: [nbs/ui/*]
        - section: The Trainer
          contents: [nbs/trainer/*, nbs/trainer/preflight/*, nbs/trainer/saving/*, nbs/trainer/steering/*]
        - section: Runs, options and helpers
          contents: [nbs/*.ipynb]
        - section: Writing recipes
          contents: [nbs/recipe_kit/*]
        - section: Denoising
          contents: [nbs/recipes/denoise/*]
        - section: SampleRNN
          contents: [nbs/recipes/samplernn/*]
        - section: OCR
          contents: [nbs/recipes/ocr/*]
        - section: Meshes
          contents: [nbs/recipes/mesh/*]
        - section: Speech recognition
          contents: [nbs/recipes/asr/*]
        - section: Classification
          contents: [nbs/recipes/classify/*]
        - section: Sweeps
          contents: [nbs/sweeps/*]
        - section: The command line
          contents: [nbs/cli/*]

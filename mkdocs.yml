site_name: trojbench
site_description: A benchmark for backdoor attacks on image classifiers and the defenses against them
use_directory_urls: false # So that the pages open straight from the disk.
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false # The theme would fetch its fonts from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

hooks: [manual/links.py, manual/methods.py, manual/commands.py, manual/api.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on a git host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

nav:
  - Home: index.md
  - Check and repair a model:
      - Scan a model: scan.md
      - Repair a model: repair.md
      - Guard its inputs: guard.md
  - Audit data:
      - Audit a training folder: audit.md
  - Compare a new method:
      - Tutorial: tutorial.md
      - Run a benchmark: commands.md
      - Write a plugin: plugins.md
      - Fine-tune from parents: fine-tuning.md
      - Evaluate your own zoo: evaluate.md
      - Tables, figures and reports: output.md
  - Reproduce a table:
      - The two papers: papers.md
      - Leaderboards: repository/leaderboards/README.md
      - Topological analyses: topology.md
  - Methods:
      - Attacks: attacks.md
      - Detectors that inspect one model: detectors-blind.md
      - Detectors that learn from a zoo: detectors-learnt.md
      - multiprobe: multiprobe.md
      - Repairs, filters and robust training: mitigation.md
      - Catalogue: reference/methods.md
  - Reference:
      - Model files: models.md
      - Data sets and architectures: data.md
      - Statistics: statistics.md
      - Error rates of scan: calibration.md
      - Performance: performance.md
      - Command line: reference/command-line.md
      - Python API: reference/api.md
      - Toolkit: reference/toolkit.md
  - The project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md

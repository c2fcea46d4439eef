site_name: nodulenet
site_description: A 3D lung-nodule detector for chest CT. Research software, not a medical device.
site_dir: build/site
use_directory_urls: false # so that the site opens from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false # Fonts would be fetched from another site.
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
nav:
  - Home: index.md
  - Getting started: [quickstart.md, install.md]
  - Guides: [detect.md, training.md, export.md, evaluation.md, api.md, library.md]
  - Follow-up, review and PACS: [followup.md, review.md, pacs.md]
  - For a paper: [methods.md, model.md, comparison.md, speed.md]
  - Reference:
      - glossary.md
      - cli.md
      - python.md
      - config.md
      - scans.md
      - results.md
      - datasets.md
      - runs.md
      - scoring.md
      - exported-models.md
      - guidelines.md
      - node.md
      - ops.md
      - graphs.md
      - verify.md
      - formats.md
  - The code: [architecture.md, contributing.md, CHANGELOG.md]

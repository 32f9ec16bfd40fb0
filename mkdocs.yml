site_name: perturbprop
site_dir: outputs/site
theme: { name: readthedocs, highlightjs: false }
hooks: [scripts/docs_site.py]
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
nav:
  - index.md
  - guide.md
  - tasks.md
  - circuits.md
  - models.md
  - inputs.md
  - studies.md
  - method.md
  - Reference: [reference.md, api.md, cli.md, study-format.md]
  - Measured: [performance.md, reproduction.md, spelling-or-splitting.md, copying-heads.md]
  - Development: [architecture.md, development.md]

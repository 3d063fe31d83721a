site_name: jax_diffspec
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]
nav:
  - Guide: index.md
  - Declaring: declaring.md
  - Holding things fixed: choosing.md
  - With other libraries: frameworks.md
  - Sparse matrices: sparse.md
  - Solving sparse systems: solving.md
  - Eigenpairs: eigenpairs.md
  - Constraints: constraints.md
  - Training in stages: stages.md
  - Large tables: rows.md
  - Fitting: fitting.md
  - Tangent spaces: tangent-spaces.md
  - Custom rules: rules.md
  - Stopping a derivative: stopping.md
  - Many devices: devices.md
  - Migrating: migrating.md
  - API reference: api.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md

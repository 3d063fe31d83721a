site_name: jax_diffspec
theme: readthedocs
nav:
  - Guide: index.md
  - Holding things fixed: choosing.md
  - Custom rules: rules.md
  - Tangent spaces: tangent-spaces.md
  - Sparse matrices: sparse.md
  - Solving sparse systems: solving.md
  - Many devices: devices.md
  - Migrating: migrating.md
  - API reference: api.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md

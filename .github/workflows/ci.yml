name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # a new JAX can break an unchanged main

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: demo lint docs }
          - { python: "3.11", targets: test-oldest }
          - { python: "3.11", targets: test-middle LEAKS=1 }
          - { python: "3.12", targets: test-newest test-flax }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}

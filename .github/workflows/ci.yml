name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Offer conda, which supplies nvcc 12
        run: echo "$CONDA/condabin" >> "$GITHUB_PATH"
      - run: .ci/run
